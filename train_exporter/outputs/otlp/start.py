"""Turns OTLP on if the environment asks for it. Until then nothing more is imported."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from train_exporter.otlp_settings import read_config
from train_exporter.settings import Settings

if TYPE_CHECKING:
    from train_exporter.outputs.otlp.exporter import Otlp
    from train_exporter.watcher.job.member import Member
    from train_exporter.watcher.session import Session


def start_otlp(session: Session, settings: Settings, first: Member) -> Otlp | None:
    config = read_config(os.environ, in_rank=settings.serve == "rank")
    if config.problems:
        session.health.failed("otlp_settings", ". ".join(config.problems))
    if config.protocols:
        try:
            from train_exporter.outputs.otlp.exporter import Otlp

            return Otlp(config, session, settings, first)
        except Exception as error:  # such as a limit on threads, which must not cost the diagnosis
            session.health.failed("otlp", f"OTLP cannot start, and training goes on: {error!r}")
    return None
