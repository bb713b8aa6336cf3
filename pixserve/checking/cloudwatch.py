"""An endpoint's log in CloudWatch."""

from __future__ import annotations

from itertools import islice

from ..aws import Aws, explained, if_present
from ..handlers.errors import ServerError

_NEWEST_STREAMS = 3
_EVENTS_AT_EACH_END = 2000
_MOST_PAGES = 20


def log_group(name: str) -> str:
    return f"/aws/sagemaker/Endpoints/{name}"


def endpoint_log(name: str, *, region: str | None = None) -> list[str]:
    """The start and the end of the log of each of the endpoint's newest instances."""
    aws = Aws(region)
    lines = read_log(aws, name)
    if not lines:
        raise ServerError(
            f"CloudWatch has no log of an endpoint {name!r} in {aws.region}. Check the name and "
            "`--region`. There is none until a container starts, or if its role may not write logs."
        )
    return lines


def read_log(aws: Aws, name: str, variant: str = "") -> list[str]:
    group = log_group(name)
    with explained(f"read the log {group}"):
        streams = if_present(lambda: _newest_streams(aws, group, variant)) or []
        return [line for stream in reversed(streams) for line in _both_ends(aws, group, stream)]


def _newest_streams(aws: Aws, group: str, variant: str) -> list[str]:
    order = {"orderBy": "LastEventTime", "descending": True}
    streams = aws.pages("logs", "describe_log_streams", "logStreams", logGroupName=group, **order)
    names = (stream["logStreamName"] for stream in streams)
    return list(islice((name for name in names if name.startswith(variant)), _NEWEST_STREAMS))


def _both_ends(aws: Aws, group: str, stream: str) -> list[str]:
    # A failure to load is at the start, and a failed request at the end.
    head = _events(aws, group, stream, from_head=True)
    tail = _events(aws, group, stream, from_head=False) if len(head) >= _EVENTS_AT_EACH_END else []
    seen = set(head)
    events = head + [event for event in tail if event not in seen]
    return [line for _, message in events for line in message.splitlines()]


def _events(aws: Aws, group: str, stream: str, from_head: bool) -> list[tuple[int, str]]:
    request = {"logGroupName": group, "logStreamName": stream, "startFromHead": from_head}
    events: list[tuple[int, str]] = []
    for _ in range(_MOST_PAGES):
        page = aws.client("logs").get_log_events(**request, limit=_EVENTS_AT_EACH_END)
        found = [(event["timestamp"], event["message"]) for event in page["events"]]
        events = events + found if from_head else found + events
        # A page may be empty in the middle of a stream. Only a repeated token marks the end.
        token = page["nextForwardToken" if from_head else "nextBackwardToken"]
        if len(events) >= _EVENTS_AT_EACH_END or token == request.get("nextToken"):
            break
        request["nextToken"] = token
    return events
