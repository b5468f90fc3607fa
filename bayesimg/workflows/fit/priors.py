"""Apply fabber's prior options to a model."""

from typing import Any

from bayesimg.analyses.transformed_priors import resolve_transformed_prior
from bayesimg.engine.forward_model.model import Model, PriorType
from bayesimg.engine.forward_model.transforms import Transform
from bayesimg.errors import InputError
from bayesimg.io.images import Image
from bayesimg.logs import get_logger
from bayesimg.workflows.fit.model_options import ModelOptions

log = get_logger(__name__)

_PRIOR_TYPES: dict[str, PriorType] = {
    "N": "gaussian",
    "M": "spatial",
    "P": "spatial",
    "A": "ard",
    "I": "gaussian",
}
_TRANSFORMS: dict[str, Transform] = {"i": "identity", "l": "log", "s": "softplus", "f": "logit"}
_MODEL_DEFAULT = "-"


def _expand_prior_types(pattern: str, output_names: list[str]) -> dict[str, str]:
    """Map parameter names to prior types. A + repeats the preceding letter to fill the list."""
    head, plus, tail = pattern.partition("+")
    fill_count = len(output_names) - len(head) - len(tail)
    if fill_count < 0 or "+" in tail:
        raise InputError(
            f"`param_spatial_priors={pattern}` does not match the model's {len(output_names)} "
            f"parameters: {', '.join(output_names)}"
        )
    letters = head + (head[-1:] or _MODEL_DEFAULT) * fill_count * len(plus) + tail
    return {
        name: letter
        for name, letter in zip(output_names, letters, strict=False)
        if letter != _MODEL_DEFAULT
    }


def apply_priors(
    model: Model,
    output_names: list[str],
    pattern: str | None,
    options: ModelOptions,
    data: Image,
    scale: float,
    *,
    is_built_in: bool,
) -> tuple[Model, dict[str, str]]:
    """Return the model with the requested priors, and the option that set each."""
    letters = _expand_prior_types(pattern, output_names) if pattern else {}
    sources = dict.fromkeys(letters, "`param_spatial_priors`")
    prefixes: dict[str, list[str]] = {}
    for prefix in options.list_numbered_names("PSP_byname"):
        name = model[options.get_text(prefix) or ""].name
        prefixes.setdefault(name, []).append(prefix)
        sources[name] = f"`{prefix}`"

    def find_option(name: str, suffix: str) -> str:
        """Return the last option that sets `suffix` for a parameter, or "". All count as read."""
        candidates = (f"{prefix}_{suffix}" for prefix in prefixes.get(name, []))
        matches = [option for option in candidates if options.get_value(option) is not None]
        return matches[-1] if matches else ""

    for name, source in sources.items():
        parameter = model[name]
        changes: dict[str, Any] = {}
        image_option = find_option(name, "image")
        if name in output_names:
            numbered_option = f"image_prior{output_names.index(name) + 1}"
            if options.get_value(numbered_option) is not None:
                image_option = image_option or numbered_option
        letter = (options.get_text(find_option(name, "type")) or letters.get(name, "")).upper()
        if letter == _MODEL_DEFAULT:
            letter = letters.get(name, "").upper()
        if letter and letter not in _PRIOR_TYPES:
            raise InputError(
                f"{source}: the prior type {letter} is not supported: expected "
                + " or ".join(_PRIOR_TYPES)
            )
        if letter == "I" and not image_option:
            raise InputError(
                f"{source}: the image prior on {name} needs its image, `PSP_bynameN_image`"
            )
        if letter == "P":
            log.info("the prior P on %s is the same spatial prior as M here", name)
        if letter == "N" and parameter.prior == "ard":
            log.info("the prior N on %s turns its ARD off; - keeps the model's default", name)
        if letter:
            changes["prior"] = _PRIOR_TYPES[letter]
        if (mean := options.get_number(find_option(name, "mean"))) is not None:
            changes["mean"] = mean
        if image := options.open_image(image_option, data):
            changes["mean"] = image.read_volume()
        if option := find_option(name, "transform"):
            changes["transform"] = _TRANSFORMS[options.get_choice(option, list(_TRANSFORMS))]
        precision_option = find_option(name, "prec")
        if (precision := options.get_number(precision_option)) is not None and precision <= 0:
            raise InputError(f"`{precision_option}`: expected a value above 0, found {precision:g}")
        resolve_transformed_prior(parameter, changes, precision, scale, is_built_in=is_built_in)
        model = model.with_prior(name, **changes)
        if letter == "A" and not model[name].sd:
            raise InputError(f"{source}: ARD needs an inferred parameter, but {name} is fixed")
    return model, sources
