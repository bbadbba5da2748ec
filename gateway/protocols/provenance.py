"""What made an output, under vLLM's names: the fields that a trainer reads beside the ids."""

from __future__ import annotations

from gateway.generation.job import Update, WeightSpan


def weight_versions(update: Update) -> list[WeightSpan] | None:
    """Only a choice's last update has them, and they cover its whole output."""
    return update.provenance.weight_versions if update.provenance else None
