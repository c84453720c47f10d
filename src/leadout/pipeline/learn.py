"""The main job: from a model and its prompts to a drafter and a measured speed-up."""

import math
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path

from leadout.backends.llama_cpp.target import exposes_layers
from leadout.bundles import read_bundle
from leadout.bundles.manifest import DRAFTS_WITH, MANIFEST_NAME, Parts
from leadout.captures import assemble, open_shards
from leadout.captures.listing import MIN_GENERATED
from leadout.cluster.connection import Cluster
from leadout.decoding.requests import Sampling
from leadout.errors import OptionError
from leadout.export import export_gguf
from leadout.files import replace_file, writing
from leadout.model import Model
from leadout.pipeline.bench import (
    HISTORY,
    MIXTURE,
    PARTS,
    PLAIN,
    Contender,
    Lap,
    completions_of,
    own_contenders,
    race,
    speed_ratio,
    summarise,
)
from leadout.pipeline.capture import CapturePlan, capture_requests
from leadout.pipeline.holdout import hold_out
from leadout.pipeline.report import Example, Learned, Temperatures, render_report
from leadout.pipeline.requests import GREEDY, PromptRequest, Prompts, as_prompts, as_seconds, usable_requests
from leadout.pipeline.train import TrainingPlan, train_bundle
from leadout.pipeline.workspace import Inputs, Workspace, open_workspace
from leadout.progress import OnProgress, Progress, silent
from leadout.prompts import Prompt, SamplingOptions
from leadout.prompts.logs import Sample
from leadout.training.checkpoints import CurvePoint
from leadout.training.destination import Captured, Destination

_CAPTURE_SHARE = 0.65
_TRAFFIC_SHARE = 0.35
"""Of the capture. By then it shows whether the traffic recurs."""
_SYNTHETIC_A_MINUTE = 200
"""Of the whole run. Two cores answer fewer, even with a small model."""
_MAX_PASSES = 8
_PROMPTS_A_MINUTE = 500
_CHARACTERS_A_MINUTE = 1_000_000
"""Both are more than one worker gets through."""
_FEWEST_MINUTES = 4
_LONGEST_REPLY = 1024
"""Agents allow tens of thousands of tokens, and one reply that runs away would take all the time."""
_FEWEST_MEASURED = 5
"""Conversations. Fewer give no interval."""
_MEASURE_SHARE = 0.1
_MIN_MEASURE_SECONDS = 45.0
_SAVE_SECONDS = 10.0


def learn(
    model: Model,
    prompts: Prompts | Sample,
    out: str | Path,
    *,
    minutes: float = 20.0,
    sampling: Sampling = GREEDY,
    raw: bool = False,
    keep_data: bool = False,
    ray: str | None = None,
    workers: int | None = None,
    serve_options: Sequence[str] = (),
    on_progress: OnProgress = silent,
) -> Learned:
    """Write the bundle `out/drafter`, `out/drafter.gguf` and `out/report.html`.

    Reading, capturing and training share `minutes`, and of a long list a sample is taken. Measuring follows,
    for a tenth as long or 45 seconds, and on five conversations at least. The same call resumes a run.
    `ray` and `workers` are as in `capture` and `train`. `serve_options` end the command in the report.
    """
    began, cluster = time.monotonic(), Cluster.of(ray, workers)
    require_long_enough(sampling)
    if not isinstance(sample := prompts, Sample):
        listed, sample = as_prompts(sample), new_sample(minutes, workers)
        sample.offer(listed)
    model.require_drafting()
    longest = max(_LONGEST_REPLY, sampling.max_tokens)
    requests = usable_requests(
        model, [_capped(one, longest) for one in sample.prompts], sampling, raw, on_progress
    )
    split, whole = hold_out(requests), as_seconds(minutes)
    with open_workspace(Path(out), Inputs.of(model, requests)) as workspace:
        seconds = max(whole - sample.seconds - (time.monotonic() - began), whole / 2)
        capturing = CapturePlan(
            _CAPTURE_SHARE * seconds,
            _MAX_PASSES,
            cluster,
            traffic_seconds=_TRAFFIC_SHARE * _CAPTURE_SHARE * seconds,
            synthetic=math.ceil(_SYNTHETIC_A_MINUTE * minutes * (workers or 1)),
        )
        captured = _capture(model, split.training, workspace, capturing, on_progress)
        left = max(seconds - workspace.record.capture_seconds, (1 - _CAPTURE_SHARE) * seconds)
        plan = TrainingPlan(left, model.processor.threads, cluster, state_path=workspace.trainer_state)
        curve = _train(model, workspace, plan, on_progress)
        gguf = workspace.gguf if exposes_layers(model.checkpoint.fit.family) else None
        if gguf:
            export_gguf(read_bundle(workspace.bundle), model.checkpoint, gguf)

        # An agent's turns share most of their text, and reading it anew would take most of the time.
        prefixes = _prefix_bytes(model, split.held_out)
        contenders = own_contenders(model, [workspace.bundle], 1, split=True, prefix_cache_bytes=prefixes)
        patience = max(_MEASURE_SHARE * whole, _MIN_MEASURE_SECONDS)
        measured, laps = _measure(contenders, split.held_out, patience, on_progress)
        learned = Learned(
            workspace.bundle,
            gguf,
            workspace.report,
            summarise(model, measured, laps, batch=1),
            speed_ratio(laps[MIXTURE], laps[HISTORY]),
            captured,
            curve,
            _temperatures(model, measured, sampling),
            (*(("--weights", str(model.weights)) if model.weights else ()), *serve_options),
        )
        replies = completions_of(laps[learned.delivered.name])
        _draft_with(workspace.bundle, PARTS[learned.delivered.name])
        replace_file(workspace.report, render_report(learned, replies).encode())
        workspace.finish(keep_data)
    return replace(learned, example=Example(measured[0].prompt, completions_of(laps[PLAIN])[0], replies[0]))


def new_sample(minutes: float, workers: int | None) -> Sample:
    """With room for more prompts than a run of this length can answer."""
    scale = max(as_seconds(minutes) / 60, _FEWEST_MINUTES) * (workers or 1)
    return Sample(math.ceil(_PROMPTS_A_MINUTE * scale), math.ceil(_CHARACTERS_A_MINUTE * scale))


def require_long_enough(sampling: Sampling) -> None:
    if sampling.max_tokens < MIN_GENERATED:
        raise OptionError(
            f"max_tokens must be at least {MIN_GENERATED} for a reply to teach a drafter anything"
        )


def _capped(prompt: Prompt, longest: int) -> Prompt:
    if (prompt.sampling.max_tokens or 0) <= longest:
        return prompt
    return replace(prompt, sampling=replace(prompt.sampling, max_tokens=longest))


def _prefix_bytes(model: Model, conversations: Sequence[Sequence[PromptRequest]]) -> int:
    """For each contender: room for the longest prompt, with its taps."""
    longest = max(len(turn.prompt_token_ids) for turns in conversations for turn in turns)
    return min(3 * longest * model.target.cache_bytes_per_token, model.free_memory // 16)


def _measure(
    contenders: Mapping[str, Contender],
    conversations: Sequence[Sequence[PromptRequest]],
    seconds: float,
    on_progress: OnProgress,
) -> tuple[list[PromptRequest], dict[str, list[Lap]]]:
    """A lap is a conversation. Its turns are alike, so resampling them apart would narrow the interval."""
    began, laps = time.monotonic(), {name: list[Lap]() for name in contenders}
    measured: list[PromptRequest] = []
    for number, turns in enumerate(conversations):
        spent = (time.monotonic() - began) / seconds
        if number >= _FEWEST_MEASURED and spent > 1:
            break
        done = max(number / len(conversations), min(spent, number / _FEWEST_MEASURED))
        on_progress(Progress("measure", done, f"{len(measured):,} prompts"))
        order = [*islice(contenders, number % len(laps), None), *islice(contenders, number % len(laps))]
        # However slow the model, a conversation's share of the time is overrun by one turn at most.
        share = seconds / _FEWEST_MEASURED
        raced = race(
            {name: contenders[name] for name in order}, turns, batch=1, seconds=share, on_progress=silent
        )
        measured += turns[: len(raced[PLAIN])]
        for name, own in raced.items():
            laps[name].append(_joined(own))
    on_progress(Progress("measure", 1.0))
    return measured, laps


def _joined(laps: Sequence[Lap]) -> Lap:
    return Lap(
        sum(lap.decoded for lap in laps),
        sum(lap.decode_seconds for lap in laps),
        sum(lap.total_seconds for lap in laps),
        tuple(completions_of(laps)),
        sum(lap.prompt_tokens for lap in laps),
        sum(lap.prompt_seconds for lap in laps),
    )


def _temperatures(model: Model, measured: Sequence[PromptRequest], sampling: Sampling) -> Temperatures:
    used = [request.sampling.temperature for request in measured]
    unsaid = any(request.prompt.sampling.temperature is None for request in measured)
    served = model.chat.default_sampling(SamplingOptions()).temperature
    return Temperatures(min(used), max(used), sampling.temperature if unsaid else None, served)


def _draft_with(bundle: Path, parts: Parts) -> None:
    """The other half stays in the bundle, for `train --from` and `export`."""
    manifest = read_bundle(bundle).manifest
    chosen = manifest.model_copy(update={"metadata": {**manifest.metadata, DRAFTS_WITH: parts}})
    replace_file(bundle / MANIFEST_NAME, chosen.encode())


def _capture(
    model: Model,
    requests: Sequence[PromptRequest],
    workspace: Workspace,
    plan: CapturePlan,
    on_progress: OnProgress,
) -> Captured:
    record = workspace.record
    if record.captured:
        return record.captured
    origin = time.monotonic() - record.capture_seconds

    def note_time(progress: Progress) -> None:
        spent = time.monotonic() - origin
        if spent - record.capture_seconds > _SAVE_SECONDS:
            record.capture_seconds = spent
            workspace.save()
        on_progress(progress)

    spent = record.capture_seconds
    rest = replace(plan, seconds=plan.seconds - spent, traffic_seconds=plan.traffic_seconds - spent)
    destination = Destination(workspace.capture, resume=True)
    record.captured = capture_requests(model, requests, destination, rest, note_time)
    record.capture_seconds = time.monotonic() - origin
    workspace.save()
    return record.captured


def _train(
    model: Model, workspace: Workspace, plan: TrainingPlan, on_progress: OnProgress
) -> tuple[CurvePoint, ...]:
    record = workspace.record
    if record.curve is not None:
        return record.curve
    began = time.monotonic()
    if workspace.shards.exists():
        shards = open_shards(workspace.shards)
    else:
        shards = assemble(
            workspace.capture, workspace.shards, quarantine_named_errors=True, on_progress=on_progress
        )
    if workspace.bundle.exists():  # This run's own, from just before an interruption.
        with writing(workspace.bundle):
            shutil.rmtree(workspace.bundle)
    rest = replace(plan, seconds=max(plan.seconds - (time.monotonic() - began), plan.seconds / 2))
    trained = train_bundle(model.checkpoint, shards, workspace.bundle, rest, on_progress)
    record.curve = trained.curve
    workspace.save()
    return trained.curve
