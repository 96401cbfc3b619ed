"""The upper bound on ln Z against pyGMs, with the same order and the same limit on a table."""

import functools
from dataclasses import dataclass

import jaxpot as jp
from benchmarks import meters, real_models
from jaxpot.elimination import flat
from jaxpot.elimination.buckets import split_buckets
from jaxpot.elimination.effort import Effort
from jaxpot.elimination.mini_bucket_sizes import tighten
from jaxpot.elimination.orders import PrimalGraph, min_fill_orders
from jaxpot.elimination.simplify import simplify
from jaxpot.elimination.weighted_buckets import WeightedBuckets
from jaxpot.regions.structure import Structure

MODELS = {"Grids_15": 14, "linkage_16": 12, "CSP_11": 8, "Promedus_11": 10, "2bitcomp_5.cnf": 18}
PEER_PASSES, PASSES = 5, 10


@dataclass
class Bound:
    model: jp.Model
    entries: int
    log_partition: float

    def run(self):
        structure = Structure(self.model.scopes, self.model.states)
        reduced = simplify(structure, self.model.energies, self.model.evidence)
        structure, weights = reduced.structure, reduced.log_weights
        (order,) = min_fill_orders(PrimalGraph.of(structure), 1)

        def ours():
            buckets = split_buckets(structure, order, self.entries)
            weighted = WeightedBuckets(structure, weights, buckets)
            tighten(weighted, Effort(None, (PASSES + 0.5) * weighted.pass_cost))
            return weighted.bound

        seconds, bound = meters.timed(ours)
        row = {"upper_gap": bound - self.log_partition, "seconds": seconds}
        if not meters.installed("pygms"):
            return row | {"missing": ["pyGMs"]}
        from benchmarks.peers.pygms_buckets import bound_function

        tables = flat.tables(structure, weights)
        taken, theirs = meters.timed(
            bound_function(structure, tables, order, self.entries, PEER_PASSES)
        )
        return row | {
            "peer": "pyGMs",
            "peer_seconds": taken,
            "peer_gap": theirs - self.log_partition,
            "ratio": taken / seconds,
            "right": self.log_partition - 1e-3 <= bound <= theirs + 1e-3,
            "at_least": {"ratio": 2},
        }


def real(name, bits):
    return Bound(real_models.read(name), 2**bits, real_models.references()[name]["log_partition"])


def cases(quick):
    if quick:
        model = real_models.spin_glass(5)
        yield "5×5 spin glass", lambda: Bound(model, 8, float(jp.infer(model).log_partition))
    elif not real_models.references():
        yield real_models.MISSING
    else:
        for name, bits in MODELS.items():
            yield f"{name}, 2^{bits} entries", functools.partial(real, f"{name}.uai", bits)
