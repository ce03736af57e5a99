"""Which group a pass begins in, and at which batch."""

from gensocket._schedule.group import Group
from gensocket._schedule.jobs import Job
from gensocket._schedule.position import START, BatchId, SourceSpec

Place = tuple[Group | None, BatchId]
"""With no group, the job needs a new one."""


def flows(job: Job, spec: SourceSpec) -> bool:
    """Whether the job's passes pay no heed to epochs."""
    return spec.endless or job.options.steps is not None


def place(job: Job, groups: list[Group], spec: SourceSpec) -> Place:
    position, own = job.position, job.group
    if own is not None and job.cursor != position.batch:
        own = None
    if spec.one_shot:  # There is one group, which cannot go back.
        return groups[0], max(position.batch, groups[0].oldest if job.exact else _kept(own, groups))
    hosts = [group for group in groups if _admits(group, job)]
    if not job.exact:
        return _in_any_order(job, own, hosts, groups, spec)
    if own is not None and own.lacking is position.had is None and position.begins_epoch:
        return own, position.batch
    hosts.sort(key=lambda group: group is not own)
    return next((group for group in hosts if group.has(position)), None), position.batch


def _kept(own: Group | None, groups: list[Group]) -> BatchId:
    return own.oldest if own else groups[0].tail


def _admits(group: Group, job: Job) -> bool:
    if job.options.on_lag == "skip" or group.jobs in ([], [job]):
        return not (job.exact and group.allows_gaps)
    return job.options.on_lag == "wait" and group.binds


def _in_any_order(
    job: Job, own: Group | None, hosts: list[Group], groups: list[Group], spec: SourceSpec
) -> Place:
    """Wherever the most can be shared."""
    options, asked, is_flowing = job.options, job.position.batch, flows(job, spec)
    # It can take another group's batches without joining it, from wherever a pass can begin.
    followed = [
        entry.id
        for group in (groups if spec.repeats and not spec.draws else ())
        for entry in group.entries
        if group is not job.group and group.jobs
        if entry.id[1] == 0 or (spec.endless and entry.id == group.oldest)
    ]
    latest = max([asked, *followed]) if job.position.begins_epoch else asked
    if own is not None and (options.on_lag != "own_pace" or is_flowing or latest == asked):
        return own, asked

    joins_now = is_flowing or options.join == "now"
    starts_at_once = spec.draws and options.join == "auto" and options.on_lag != "skip"
    hosts = [
        group
        for group in hosts
        if group.jobs != [job]
        if group.jobs or spec.draws == (group.lacking is not None)
        if joins_now or not starts_at_once or group.tail[1] == 0 or not group.holders
    ]
    if not hosts:
        return None, latest
    host = max(hosts, key=lambda group: (any(j.reading for j in group.jobs), len(group.jobs)))
    if not host.jobs and asked != START and job.position.begins_epoch:
        return host if host.oldest <= asked else None, asked  # Alone, it keeps its own epochs.
    start = host.tail
    if start[1] and not (joins_now or (options.on_lag == "skip" and host.jobs)):
        start = start[0] + 1, 0
    if spec.endless or not host.jobs:
        start = max(start, asked)
    return (None, asked) if start[1] and start > host.head else (host, start)
