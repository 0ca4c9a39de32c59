"""Steers the choice among the registry's candidates, so that tests reach those that are not the default."""

from pumice.kernels import registry
from pumice.lowering import codegen


def each_candidate(monkeypatch, kind, share=slice(None)):
    """For a `for` statement whose body compiles one kernel of the algorithm `kind`: once for each config."""
    pending = None

    def next_candidate(problem, device):
        nonlocal pending
        ranked = registry.candidates(problem, device)
        if not (own := [x for x in ranked if isinstance(x.algorithm, kind)]):
            return ranked
        pending = own[share] if pending is None else pending
        return [pending.pop()]

    monkeypatch.setattr(codegen, "candidates", next_candidate)
    while pending != []:
        before = None if pending is None else len(pending)
        yield
        assert pending is not None, f"{kind.__name__} was not a candidate"
        assert before in (None, len(pending) + 1)
