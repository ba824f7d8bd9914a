"""How long an operator takes on a device. Every planner gets its compute times from here."""

from collections.abc import Mapping
from typing import NamedTuple

from shardplan.model.hardware.device import Device
from shardplan.model.operators.work import Work

MeasuredTimes = Mapping[str, Mapping[str, float]]
"""Seconds by device kind, then by operator name."""


class Measurement(NamedTuple):
    """The seconds that some work took on one kind of device."""

    seconds: float
    work: Work


def operator_seconds(work: Work, device: Device, measured: Measurement | None = None) -> float:
    """The seconds that `work` takes on `device`.

    Without a measurement, that is the roofline's prediction. A measurement of this very work
    stands as it is. One of other work, such as the whole of which this is a tile, is scaled by the
    ratio of the two predictions.
    """
    if measured is None:
        return _roofline_seconds(work, device)
    if measured.work == work or not (reference := _roofline_seconds(measured.work, device)):
        return measured.seconds
    return measured.seconds * _roofline_seconds(work, device) / reference


def _roofline_seconds(work: Work, device: Device) -> float:
    further_launches = (work.num_kernels - 1) * device.launch_latency
    return device.compute_time(work.flops, work.traffic, work.dtype) + further_launches
