"""What a report tells its reader to believe and to do, as text to search."""


def advice(diagnosis):
    """Join the diagnosis's next step and its workarounds."""
    parts = [part for one in diagnosis.workarounds for part in (one.title, one.cell, one.shell)]
    return "\n".join(filter(None, [diagnosis.next_step, *parts]))


def full_text(diagnosis):
    return "\n".join([diagnosis.title, diagnosis.explanation, *diagnosis.evidence, advice(diagnosis)])
