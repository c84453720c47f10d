"""What a Modelfile adds to the requests for a model that is named from Ollama's store."""

import logging
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from leadout.constraints import Constraints
from leadout.errors import ModelError, first_fault
from leadout.prompts import Conversation, Message
from leadout.prompts.bodies.ollama import Options
from leadout.weights.ollama import Modelfile

OLLAMA_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.9}
"""Where a Modelfile is silent. Ollama's usual penalty is left out: ours covers far more than 64 tokens."""

_log = logging.getLogger(__name__)


def with_modelfile(conversation: Conversation, modelfile: Modelfile) -> Conversation:
    """As in Ollama, only a system message that comes first replaces the Modelfile's."""
    messages = conversation.messages
    if messages and messages[0].role == "system":
        system, messages = messages[:1], messages[1:]
    else:
        system = (Message("system", modelfile.system),) if modelfile.system else ()
    examples = () if conversation.token_ids else modelfile.messages  # Earlier tokens hold them already.
    opening = (Message(one.role, one.content) for one in examples)
    return replace(conversation, messages=(*system, *opening, *messages))


def modelfile_sampling(modelfile: Modelfile, constraints: Constraints) -> dict[str, Any]:
    """Its parameters mean what a request's options do. They are named as the fields of `Sampling`."""
    parameters = dict(modelfile.parameters)
    for name, harmless in Options.unsupported.items():
        if (value := parameters.pop(name, None)) and value != harmless:
            _log.warning("warning: %s in the Modelfile of %s is not supported", name, modelfile.name)
    try:
        options = Options.model_validate(parameters)
    except ValidationError as error:
        raise ModelError(f"the Modelfile of {modelfile.name} cannot be used: {first_fault(error)}") from None
    sampling = options.sampling(max(options.num_predict, 0) or None, None)
    # Stops are made for the Go template. One such as <think> would end each reply to the Jinja one at once.
    reasoning, calls = constraints.reasoning_format, constraints.tool_format
    syntax = [reasoning.opening, reasoning.closing, *reasoning.framing] if reasoning else []
    written = "\0".join([*syntax, *(calls.texts() if calls else ())])
    stops = (stop for stop in sampling.stop or () if not (stop[0] in "<[" and stop in written))
    return replace(sampling, stop=tuple(stops) or None).given()
