"""The [notify] section: where messages for the operator go.

`settings` has the section's model. An Apprise URL holds a password or a token, so no error about
this section quotes a value: it names the URL by its position.
"""
