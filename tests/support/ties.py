"""The ways in which a model with a tied head is stored. Each takes the tensors of one with only the embedding."""

from support.checkpoints import store

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

TIED_FORMS = {
    "both": lambda tensors: tensors | {HEAD: tensors[EMBEDDING]},
    "both, in two types": lambda tensors: tensors | {HEAD: store(tensors[EMBEDDING].values(), "F32")},
    "only the head": lambda tensors: {HEAD if name == EMBEDDING else name: t for name, t in tensors.items()},
    "the base model": lambda tensors: {name.removeprefix("model."): t for name, t in tensors.items()},
}


def with_other_head(tensors):
    """It differs from the embedding in the last value alone."""
    values = tensors[EMBEDDING].values()
    values[-1, -1] += 1
    return tensors | {HEAD: store(values, "BF16")}
