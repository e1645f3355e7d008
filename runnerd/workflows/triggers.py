"""What starts a workflow, and what its expressions then know."""

from typing import Any, NamedTuple

from runnerd.model import Origin
from runnerd.workflows.limits import WorkflowError
from runnerd.workflows.values import Partial, Unknown, as_text

CALL = "workflow_call"


class Trigger(NamedTuple):
    origin: Origin
    inputs: dict[str, Any]

    @property
    def from_fork(self) -> "Trigger | None":
        event = self.origin.event
        if event.startswith("pull_request") or event == "workflow_run":
            return self._replace(origin=Origin(event, fork=True))
        return None

    def contexts(self, repository: str) -> dict[str, Any]:
        name, fork = self.origin
        if name == CALL:  # the caller's event is what counts
            return {"github": Partial(), "inputs": self.inputs}
        event = Partial(inputs={key: _typed_in(value) for key, value in self.inputs.items()})
        github = Partial(event_name=name, event=event, repository_owner=repository.split("/")[0])
        if not repository.endswith("*"):
            github["repository"] = repository
        if self.from_fork:
            # These are what workflows test to keep forks off their own runners.
            own = github.get("repository", Unknown("the repository is not known"))
            head = Partial(fork=fork, full_name="a stranger's fork" if fork else own)
            event["pull_request"] = Partial(head=Partial(repo=head))
            event["workflow_run"] = Partial(head_repository=head)
        return {"github": github, "inputs": self.inputs}


def read(on: Any, line: int) -> list[Trigger]:
    events = list(on) if isinstance(on, dict | list) else [on]
    if not events or not all(isinstance(event, str) for event in events):
        raise WorkflowError("on should name the events that start the workflow", line)
    return [
        Trigger(Origin(event, fork=False), _defaults(_part(_part(on, event), "inputs")))
        for event in dict.fromkeys(events)
    ]


def _part(table: Any, key: str) -> dict[str, Any]:
    part = table.get(key) if isinstance(table, dict) else None
    return part if isinstance(part, dict) else {}


def _defaults(inputs: dict[str, Any]) -> dict[str, Any]:
    defaults = {}
    for name in inputs:
        value = _part(inputs, name).get("default")
        if value is None:
            value = Unknown(f"input {name} has no default")
        elif "${{" in as_text(value):
            value = Unknown(f"the default of input {name} is an expression")
        defaults[name] = value
    return defaults


def _typed_in(value: Any) -> Any:
    """The event, unlike `inputs`, holds only text."""
    return value if isinstance(value, Unknown) else as_text(value)
