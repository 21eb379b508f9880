"""What `edge8 targets` prints."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from edge8.exporters.ops.activation import MIXING_ACTIVATIONS
from edge8.exporters.targets.target import Target
from edge8.models.catalogue import ACTIVATIONS, GATES
from edge8.reports.render.terminal import aligned
from edge8.reports.study.bench import Case
from edge8.reports.study.staircases import HARD, USUAL, function_named

LEGEND = (
    "Each form is the fastest for inputs from -8 to 8. After 'or' comes the accurate form that a "
    "hard range, -10 to 1, needs instead. A plan chooses for each layer, by its range and "
    f"sensitivity. The gated units ({', '.join(GATES)}) are their gate's form and a product."
)


def overview(targets: Sequence[Target]) -> Iterator[str]:
    yield from aligned([[target.name, _state(target), target.description] for target in targets])
    alike = defaultdict(list)
    for target in targets:
        alike[tuple(aligned(_forms(target)))].append(target.name)
    for lines, names in alike.items():
        yield from ("", ", ".join(names), *(f"  {line}" for line in lines))


def _forms(target: Target) -> list[list[str]]:
    users = defaultdict(list)
    for name in ACTIVATIONS:
        if function := function_named(name):
            cases = (
                Case.over(function, *USUAL).fastest(target),
                Case.over(function, *HARD).accurate(target),
            )
            users[", or ".join(dict.fromkeys(case.form_name for case in cases))].append(name)
    for name, op in MIXING_ACTIVATIONS.items():
        wide = f"int{target.wide_bits} ops" if target.wide_bits else "float"
        users["int8 ops" if op in target.narrow else wide].append(name)
    return [[form, ", ".join(names)] for form, names in users.items()]


def _state(target: Target) -> str:
    return target.extra.command if target.extra and not target.extra.installed else "installed"
