"""Finds forward passes that, together, run all of a model's layers.

Each pass runs on inputs of several sizes. That tells how a layer's rows follow from the token count.
"""

import inspect
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from . import Refusal
from .inputs import LENGTH, Proposal, proposals
from .recorder import Call, Recorder, weight_name

_METHODS = ("forward", "get_text_features", "get_image_features", "get_video_features", "get_audio_features")


@dataclass
class Pass:
    prefix: str  # Of the names of the tower's layers.
    tower: Any
    method: str
    proposal: Proposal
    size: int = 0  # Of its smaller input.
    tokens: tuple[int, int] = (0, 0)  # In each of its two inputs.
    calls: list[dict[str, Any]] = field(default_factory=list)  # Those that no earlier pass made.
    uneven: list[str] = field(default_factory=list)  # Layers whose rows are in no proportion to the tokens.

    def run(self, size: int) -> None:
        names = inspect.signature(getattr(self.tower, self.method)).parameters
        arguments = {"use_cache": False, **self.proposal.make(size)}
        function = self.tower if self.method == "forward" else getattr(self.tower, self.method)
        function(**{name: value for name, value in arguments.items() if name in names})


@dataclass
class Search:
    passes: list[Pass] = field(default_factory=list)
    failures: list[Exception] = field(default_factory=list)
    idle: dict[str, nn.Linear] = field(default_factory=dict)  # The linear layers that no pass ran.
    unreached: list[str] = field(default_factory=list)  # Those of them that want an input that was not found.


def _towers(model: nn.Module) -> list[tuple[str, Any]]:
    """The model itself, and the models inside it."""
    named = model.named_modules()
    return [(name and name + ".", module) for name, module in named if hasattr(module, "save_pretrained")]


def _input_widths(model: nn.Module) -> list[int]:
    """How many features the first layer takes, of each tower and of each of the model's own parts."""
    kinds = nn.Linear | nn.Conv1d | nn.ConvTranspose1d
    parts = [*(tower for _, tower in _towers(model)), *model.children()]
    firsts = (next((one for one in part.modules() if isinstance(one, kinds)), None) for part in parts)
    widths = (one.in_features if isinstance(one, nn.Linear) else one.in_channels for one in firsts if one)
    return list(dict.fromkeys(widths))


def _attempts(prefix: str, tower: Any) -> Iterator[Pass]:
    config = tower.config.to_dict() if hasattr(tower.config, "to_dict") else dict(tower.config)
    for method in filter(lambda method: hasattr(tower, method), _METHODS):
        names = inspect.signature(getattr(tower, method)).parameters
        for proposal in proposals(config, names, _input_widths(tower)):
            yield Pass(prefix, tower, method, proposal)


def _record_twice(recorder: Recorder, attempt: Pass) -> list[tuple[Call, Call]]:
    runs = [recorder.record(partial(attempt.run, size)) for size in (attempt.size, 2 * attempt.size)]

    def paired(kind: str) -> list[tuple[Call, Call]] | None:
        short, long = ([call for call in calls if kind in call.facts] for calls in runs)
        same = [call.facts for call in short] == [call.facts for call in long]
        return list(zip(short, long, strict=True)) if same else None

    products, attention = paired("n"), paired("heads")
    if products is None:
        raise Refusal("its layers change with the length of its input")
    unlisted = [
        call for call in runs[0] if "unlisted" in call.facts or ("heads" in call.facts and not attention)
    ]
    return (
        products
        + (attention or [])
        + [(Call({"name": call.facts["name"], "unlisted": True}),) * 2 for call in unlisted]
    )


def _uneven(recorder: Recorder, attempt: Pass, pairs: list[tuple[Call, Call]]) -> list[str]:
    """The layers whose rows, at a third size, leave the line through the first two."""
    try:
        third = [
            call for call in recorder.record(partial(attempt.run, 3 * attempt.size)) if "n" in call.facts
        ]
    except Exception:  # That is past its longest input.
        return []
    return [
        call.facts["name"]
        for call, (short, long) in zip(third, pairs, strict=False)
        if call.sizes["rows"] != 2 * long.sizes.get("rows", 0) - short.sizes.get("rows", 0)
    ]


def _measure(recorder: Recorder, attempt: Pass) -> None:
    """Each size becomes [growth, base, step], which stands for `growth * ceil(tokens / step) + base`."""
    unit = attempt.proposal.unit
    attempt.size = 1 if unit == "inputs" else LENGTH
    pairs = _record_twice(recorder, attempt)
    rows = [
        (short.sizes["rows"], long.sizes["rows"]) for short, long in pairs if short.facts.get("groups") == 0
    ]
    if attempt.proposal.kind == "text" and rows and rows[0][0] == rows[0][1] > 2 * LENGTH:
        attempt.size = rows[0][0]  # The model pads its input to a multiple of this.
        pairs = _record_twice(recorder, attempt)

    # Where the input does not have tokens, they are the rows that most layers take.
    start = span = attempt.size
    step = 1
    growths = Counter(long - short for short, long in rows if long > short)
    if unit != "tokens" and growths:
        usual = max(growths, key=lambda growth: (growth > 1, growths[growth]))
        if unit == "inputs":
            step = usual
        else:
            start, span = min(short for short, long in rows if long - short == usual), usual
    attempt.uneven = _uneven(recorder, attempt, pairs)
    attempt.tokens = start * step, (start + span) * step

    def line(short: int, long: int) -> list[float]:
        growth = (long - short) / span
        return [growth, short - growth * start, step]

    attempt.calls = [
        short.facts | {name: line(size, long.sizes[name]) for name, size in short.sizes.items()}
        for short, long in pairs
    ]


def find_passes(model: nn.Module) -> Search:
    recorder = Recorder(model)
    search = Search()
    search.idle = {
        weight_name(name): one for name, one in model.named_modules() if isinstance(one, nn.Linear)
    }
    stuck = []  # The towers that no input of some kind gets through.
    for prefix, tower in _towers(model):
        wanted: set[str] = set()
        done: set[tuple[str, str]] = set()
        for attempt in _attempts(prefix, tower):
            if search.passes and not any(name.startswith(prefix) for name in search.idle):
                break
            if (attempt.method, attempt.proposal.kind) in done:
                continue
            wanted.update(attempt.proposal.kind.split("+"))
            try:
                _measure(recorder, attempt)
            except Exception as error:  # A model may refuse an input in any way.
                search.failures.append(error)
                continue
            done.add((attempt.method, attempt.proposal.kind))
            known = {call["name"] for earlier in search.passes for call in earlier.calls}
            attempt.calls = [call for call in attempt.calls if call["name"] not in known]
            attempt.uneven = [name for name in attempt.uneven if name not in known]
            search.passes += [attempt] if attempt.calls else []
            for call in attempt.calls:
                search.idle.pop(call["name"], None)
        was_entered = any(
            call["name"].startswith(prefix)
            for one in search.passes
            if len(one.prefix) < len(prefix)
            for call in one.calls
        )
        if not was_entered and (not done or wanted - {part for _, kind in done for part in kind.split("+")}):
            stuck.append(prefix)
    search.unreached = [name for name in search.idle if name.startswith(tuple(stuck))]
    return search
