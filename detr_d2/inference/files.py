"""`detr-d2 predict`: files in, `predictions.json` and pictures out, a few images at a time."""

import sys
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from fractions import Fraction
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from detr_d2.data.decoding import declared_pixels
from detr_d2.device import choose_dtype, usable_cores
from detr_d2.errors import UserError, bullet_list
from detr_d2.inference.batching import batches, map_ahead
from detr_d2.inference.coco_results import Entry, class_indices, output_entries
from detr_d2.inference.inputs import (
    build_input_filter,
    exceeds_limit,
    file_identity,
    find_inputs,
    refuse_oversized,
)
from detr_d2.inference.journal import PredictionJournal
from detr_d2.inference.output_folder import claiming, picture_paths
from detr_d2.inference.predictor import Output, Predictor
from detr_d2.inference.video import VideoFrame, is_video, read_video, writing_video
from detr_d2.progress import tracked
from detr_d2.visualization.drawing import draw_entries, save_picture


@dataclass
class _Job:
    """An image, a video's frame, or a video's end. Each stage drops what it has used up."""

    file: str
    pixels: int = 0
    frame: int | None = None
    seconds: float = 0
    rate: Fraction = Fraction()
    is_video_end: bool = False
    is_resumed: bool = False  # a frame that only needs drawing
    error: str = ""
    is_oversized: bool = False  # whether `error` is a limit of ours, not damage
    rgb: np.ndarray | None = None
    sample: dict[str, Any] | None = None
    output: Output | None = None
    entries: list[Entry] | None = None
    drawn: np.ndarray | None = None


def predict_files(
    predictor: Predictor,
    patterns: Sequence[str],
    output: Path,
    draw: bool = True,
    resume: bool = False,
) -> None:
    inputs = find_inputs(patterns)
    pictures = picture_paths(inputs.files, output)
    settings, is_input = _settings(predictor, draw), build_input_filter(patterns, pictures)
    with (
        claiming(output, pictures.values() if draw else (), pictures),
        closing(PredictionJournal(output, settings, resume, is_input)) as journal,
    ):
        pipeline = _Pipeline(predictor, journal, pictures if draw else {})
        _run_unfinished(pipeline, pictures, resume)

    totals = journal.steps[-1]
    if not totals.images:
        refuse_oversized(pipeline.oversized, "No other input file could be read:")
        raise UserError("None of the input files could be read.")
    skipped = f"; {len(pipeline.skipped)} unreadable files skipped" if pipeline.skipped else ""
    print(
        f"{totals.detections} detections in {totals.images} images at a threshold of "
        f"{predictor.threshold:.2f}{skipped}. See {journal.path}."
    )
    inside = output.resolve()
    others = [Path(f) for f in inputs.of_other_kinds if inside not in Path(f).resolve().parents]
    if kinds := Counter(path.suffix.lower() or "no suffix" for path in others):
        commonest = ", ".join(ascii(kind) for kind, _ in kinds.most_common(5))
        print(f"{len(others)} files are neither images nor videos ({commonest}).")
    damaged = [step.damage for step in journal.steps if step.damage]
    if damaged := damaged + [error for file, error in pipeline.skipped.items() if is_video(file)]:
        lost = bullet_list(damaged + pipeline.oversized)
        raise UserError(f"The results have every readable frame, but some are lost:{lost}")
    refuse_oversized(pipeline.oversized, "The results have every other readable image:")


def detect_files(
    predictor: Predictor, files: Sequence[str], folder: Path, resume: bool
) -> dict[str, list[Entry]]:
    """The entries of each readable image. `folder` keeps them for a run that is stopped."""
    with (
        claiming(folder, ()),
        closing(PredictionJournal(folder, _settings(predictor, False), resume)) as journal,
    ):
        pipeline = _Pipeline(predictor, journal, {})
        _run_unfinished(pipeline, files, resume)
    refuse_oversized(pipeline.oversized, "Leave them out of --input, and add --resume:")
    steps = {step.file: step for step in journal.steps}
    finished = {file: steps.get(file_identity(file)) for file in files}
    return {file: journal.entries(step) for file, step in finished.items() if step}


def _run_unfinished(pipeline: "_Pipeline", files: Iterable[str], resume: bool) -> None:
    journal = pipeline.journal
    if resume:
        print(f"Going on after {journal.steps[-1].images} finished images.")
    try:
        pipeline.run([file for file in files if not journal.is_finished(file)])
    except BaseException:
        if images := journal.steps[-1].images:
            kept = f"Stopped. {journal.path} has the first {images} images; --resume goes on."
            print(kept, file=sys.stderr)
        raise


def _settings(predictor: Predictor, draw: bool) -> dict[str, Any]:
    """What must be the same for a run to go on from another."""
    checksum, cfg = 0, predictor.cfg
    has_novelty_filter = False
    for name, tensor in predictor.model.state_dict().items():
        if ".novelty_filter." in name:  # an option leaves it out, with the same --weights
            has_novelty_filter = True
        else:
            checksum = zlib.crc32(tensor.cpu().numpy().tobytes(), checksum)
    return {
        "--weights": checksum,
        "--threshold": predictor.threshold,
        "--size": cfg.INPUT.MIN_SIZE_TEST,
        "--tile": predictor.tile,
        "--center-nms": cfg.TEST.CENTER_NMS.ENABLED,
        "--one-per-object": bool(predictor.duplicate_limits),
        "--raw-scores": list(predictor.calibration),
        "--no-novelty-filter": not has_novelty_filter,
        "--precision": str(choose_dtype(cfg.TEST.PRECISION, predictor.device)),
        "--no-draw": not draw,
    }


class _Pipeline:
    """Reading and drawing go on in threads, while the model works on the images between."""

    def __init__(
        self, predictor: Predictor, journal: PredictionJournal, pictures: dict[str, Path]
    ) -> None:
        self.predictor, self.journal, self.pictures = predictor, journal, pictures
        self.skipped: dict[str, str] = {}
        self.oversized: list[str] = []  # error messages

    def run(self, files: Sequence[str]) -> None:
        total = None if any(map(is_video, files)) else len(files)
        ahead, pixels = self.predictor.batch_size + 1, attrgetter("pixels")
        with ThreadPoolExecutor(min(8, usable_cores())) as pool:
            prepared = map_ahead(pool, self._prepare, self._jobs(files), ahead, pixels)
            finished = map_ahead(pool, self._finish, self._detect(prepared), ahead, pixels)
            shown = tracked(finished, "Predicting", total, "image")
            for file, jobs in groupby(shown, attrgetter("file")):
                if is_video(file):
                    self._record_video(jobs)
                else:
                    self._record_image(next(jobs))

    def _jobs(self, files: Iterable[str]) -> Iterator[_Job]:
        for file in files:
            if not is_video(file):
                yield _Job(file, declared_pixels(file))
                continue
            end = _Job(file, is_video_end=True)
            try:
                yield from (self._frame_job(file, frame) for frame in read_video(file))
            except UserError as error:
                end.error = str(error)
            yield end

    def _frame_job(self, file: str, frame: VideoFrame) -> _Job:
        job = _Job(file, frame.rgb.size // 3, frame.number, frame.seconds, frame.rate)
        job.rgb, job.is_resumed = frame.rgb, self.journal.is_finished(file, frame.number)
        return job

    def _prepare(self, job: _Job) -> _Job:
        if not (job.is_video_end or job.is_resumed):
            try:
                job.rgb = self.predictor.read(job.file) if job.rgb is None else job.rgb
                job.sample = self.predictor.prepare(job.rgb)
            except UserError as error:
                job.rgb, job.is_oversized = None, exceeds_limit(error)
                job.error = str(error) if job.file in str(error) else f"{job.file}: {error}"
        return job

    def _detect(self, jobs: Iterable[_Job]) -> Iterator[_Job]:
        for batch in batches(jobs, self.predictor.batch_size, attrgetter("pixels")):
            self._detect_batch(batch)
            yield from batch

    def _detect_batch(self, batch: list[_Job]) -> None:
        if samples := [job.sample for job in batch if job.sample]:
            outputs = self.predictor.run(samples, rle_masks=True, show_progress=True)
            for job, output in zip([job for job in batch if job.sample], outputs, strict=True):
                job.sample, job.output = None, output

    def _finish(self, job: _Job) -> _Job:
        rgb, job.rgb, classes = job.rgb, None, self.predictor.classes
        if job.output:
            place = {"file_name": job.file} | ({} if job.frame is None else {"frame": job.frame})
            job.entries = [place | entry for entry in output_entries(job.output, classes)]
            job.output = None
        if rgb is None or not self.pictures:
            return job
        if job.entries is None:
            job.entries = self.journal.finished_entries(job.file, job.frame)
        picture = draw_entries(rgb, job.entries, class_indices(job.entries, classes))
        if job.frame is None:
            save_picture(picture, self.pictures[job.file])
        else:
            job.drawn = np.asarray(picture)
        return job

    def _record_image(self, job: _Job) -> None:
        if job.error:
            self._skip(job)
        else:
            self.journal.add(job.file, None, job.entries)
            job.entries = None

    def _record_video(self, jobs: Iterator[_Job]) -> None:
        writer, frames = None, 0
        with ExitStack() as stack:
            while not (job := next(jobs)).is_video_end:
                if job.error:
                    raise UserError(job.error)  # such as too many tiles; every frame would fail
                if not job.is_resumed:
                    self.journal.add(job.file, job.frame, job.entries)
                if job.drawn is not None:
                    path = self.pictures[job.file]
                    writer = writer or stack.enter_context(writing_video(path, job.rate))
                    writer.write(job.drawn, job.seconds)
                frames += 1
        if frames:
            self.journal.add(job.file, None, None, damage=job.error)
        else:
            self._skip(job)

    def _skip(self, job: _Job) -> None:
        if job.is_oversized:
            self.oversized.append(job.error)
        else:
            self.skipped[job.file] = job.error
        tqdm.write(f"Skipped: {job.error}", sys.stderr)
