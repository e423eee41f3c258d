"""The trainer of Sentence Transformers under a limit on forgetting."""

from limpet.integrations.extras import from_extra

with from_extra("sentence-transformers"):
    import sentence_transformers

    from limpet.integrations.transformers import PenaltyTrainer

__all__ = ["SentenceTransformerTrainer"]


class SentenceTransformerTrainer(PenaltyTrainer, sentence_transformers.SentenceTransformerTrainer):  # type: ignore[misc]
    """The original class with the arguments of `PenaltyTrainer`, and `max_drift=0.05`.

    An embedding model writes no text of its own, so give it old texts or pairs, as `keep=` or to
    `consolidate`. Their drift is that of each text's similarities to the others. With none of
    limpet's arguments and no old data, it warns and trains as the original does.
    """

    _has_default_limit = True
