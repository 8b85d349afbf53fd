from ._judge_host import Host

def judge(row: dict[str, object], mode: str, ordinal: int, stream: int, host: Host) -> tuple[object, ...]:
    """For a row of `shapes --json`: status, reason, and if it passed us, torch_us, speedup, noise, error."""
