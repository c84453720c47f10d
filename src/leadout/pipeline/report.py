"""What a `learn` run found, and its report: one HTML file that needs no script and no network.

The report is made to be shared, so it holds no prompt and no reply, and writes the home folder as ~.
"""

import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib import resources
from pathlib import Path

import jinja2

from leadout.bundles.manifest import public_name
from leadout.decoding.requests import Completion
from leadout.pipeline.bench import HISTORY, MIXTURE, PARTS, PLAIN, TRAINED, Benchmark, Ratio, Standing
from leadout.prompts import Prompt
from leadout.training.checkpoints import CurvePoint
from leadout.training.destination import Captured


@dataclass(frozen=True)
class Temperatures:
    lowest: float
    highest: float
    """Of those measured."""
    assumed: float | None
    """For the rows that name none, if there are any."""
    served: float
    """What `serve` gives such a request, unless it is told otherwise."""

    def __str__(self) -> str:
        return f"{self.lowest:g}" if self.lowest == self.highest else f"{self.lowest:g} to {self.highest:g}"

    def caveats(self) -> list[str]:
        if self.assumed in (None, self.served):
            return []
        return [
            f"Prompts that name no temperature were measured at {self.assumed:g}, but serve gives them "
            f"{self.served:g}, which changes the speed-up. Serve with --temperature {self.assumed:g}, "
            f"or learn with --temperature {self.served:g}."
        ]


@dataclass(frozen=True)
class Example:
    """The first held-out prompt, and its replies."""

    prompt: Prompt
    plain: Completion
    drafted: Completion


@dataclass(frozen=True)
class Learned:
    bundle: Path
    """It drafts as `delivered` did."""
    gguf: Path | None
    """The DSpark network alone, if llama.cpp can load it. Its speed there has not been measured."""
    report: Path
    benchmark: Benchmark
    """On prompts that were held out from everything else."""
    trained_gain: Ratio
    """The speed of history and the trained drafter together, against history alone."""
    captured: Captured
    curve: tuple[CurvePoint, ...]
    temperatures: Temperatures
    serve_options: tuple[str, ...] = ()
    """What `serve` needs, beside the drafter, to run the model as it ran here."""
    example: Example | None = field(default=None, repr=False)

    @property
    def delivered(self) -> Standing:
        """The fastest of history, the trained drafter, and the two together."""
        return max((self.benchmark[name] for name in PARTS), key=lambda one: one.tokens_per_second)

    @property
    def speed_up(self) -> float:
        return self.delivered.speed_up.value

    @property
    def pays(self) -> bool:
        """Whether the bundle beat plain decoding."""
        return self.delivered.tokens_per_second > self.benchmark[PLAIN].tokens_per_second

    @property
    def serve_command(self) -> list[str]:
        """It works from any folder."""
        drafter = str(self.bundle.absolute()) if self.pays else "none"
        return ["leadout", "serve", self.benchmark.model, "--drafter", drafter, *self.serve_options]

    def findings(self) -> list[str]:
        """The speed, the output, what training added, and any way in which `serve` will sample otherwise."""
        benchmark, gain, delivered = self.benchmark, self.trained_gain, self.delivered
        history, count = benchmark[HISTORY], benchmark.prompts
        source = {HISTORY: "history alone", TRAINED: "the trained drafter alone", MIXTURE: "both its halves"}
        if self.pays:
            speed = f"Speed-up: {delivered.speed_up} over plain decoding, on {count} held-out prompts."
        else:
            speed = (
                f"No drafter beat plain decoding on {count} held-out prompts: {delivered.speed_up} at best."
            )
        speed += f" The bundle drafts with {source[delivered.name]}."
        if not benchmark.exact:
            output = (
                f"{delivered.identical} of {count} replies have the same tokens as the plain ones. "
                "This backend rounds differently in a wider pass, which can flip a near tie."
            )
        elif benchmark.identical:
            output = f"All {count} replies are identical to the plain ones, in tokens and log-probabilities."
        else:
            output = "Some replies DIFFER from the plain ones. That is a fault in Leadout; please report it."
        if gain.value <= 1:
            share = (
                f"the trained drafter adds nothing ({gain}). More --minutes or more prompts may change that."
            )
        elif gain.interval and gain.interval[0] > 1:
            share = f"the trained drafter adds {gain} on top."
        else:
            share = f"the trained drafter adds nothing that so few prompts can prove ({gain})."
        training = f"History alone gives {history.speed_up.value:.2f}x; {share}"
        return [speed, output, training, *self.temperatures.caveats()]


_SAMPLES = 2
_STYLES = {HISTORY: "history", TRAINED: "network", MIXTURE: "mixture"}


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    step: float

    @classmethod
    def spanning(cls, low: float, high: float) -> "_Axis":
        """With about four round steps."""
        rough = max(high - low, 0.1) / 4
        unit = 10 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        return cls(low, low + step * max(1, math.ceil((high - low) / step)), step)

    @property
    def ticks(self) -> list[float]:
        return [self.low + self.step * i for i in range(round((self.high - self.low) / self.step) + 1)]

    def share(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)


def _shell_word(word: str) -> str:
    home = f"{Path.home()}/"
    return f"~/{shlex.quote(word.removeprefix(home))}" if word.startswith(home) else shlex.quote(word)


def render_report(learned: Learned, completions: Sequence[Completion]) -> str:
    source = resources.files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(source)
    drafters = [learned.benchmark[name] for name in _STYLES]
    curve = [(point.seconds, point.dev_accepted_length) for point in learned.curve] or [(0.0, 1.0)]
    return template.render(
        learned=learned,
        benchmark=learned.benchmark,
        styles=_STYLES,
        command=" ".join(map(_shell_word, learned.serve_command)),
        model=public_name(learned.benchmark.model),
        fastest=max(1e-9, *(standing.tokens_per_second for standing in learned.benchmark.standings)),
        acceptance={
            _STYLES[standing.name]: [
                (i + 1, 100 * share) for i, share in enumerate(standing.acceptance_by_position)
            ]
            for standing in drafters
        },
        acceptance_axes=(_Axis(1, len(drafters[0].acceptance_by_position), 1), _Axis(0, 100, 25)),
        curve={"network": curve},
        curve_axes=(_Axis.spanning(0, curve[-1][0]), _Axis.spanning(1, max(length for _, length in curve))),
        samples=[[token.proposer for token in completion.tokens] for completion in completions[:_SAMPLES]],
    )
