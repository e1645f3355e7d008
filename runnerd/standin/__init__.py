"""A local stand-in for GitHub, for `runnerd demo` and the tests.

It lets runnerd, and GitHub's real runner, do all their work with no account and no network. The
`world` holds the runs, jobs, runners and `pull_requests`, and hands jobs out as GitHub does. The
`server` serves it over HTTP: `rest` is the API that runnerd calls, and `broker` is the service that
runners talk to. `payloads` and `job_message` write the JSON. `simulated` is a small runner for
machines that lack the real one. `gpus` and `past` give the dashboard's demo GPUs and a history.

Where GitHub promises nothing, such as which job a runner gets, the stand-in does what suits runnerd
least. A test can also make any call fail, with a `server.Fault`.
"""
