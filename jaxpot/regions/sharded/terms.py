"""Energies, split evenly by factor, go to the devices that hold their regions."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, final

import equinox as eqx
import numpy as np
from jax.sharding import Mesh, get_abstract_mesh
from jaxtyping import Array

from jaxpot.regions import sets
from jaxpot.regions.indexing import indices
from jaxpot.regions.operators import Tables
from jaxpot.regions.sharded.blocks import BlockPartition
from jaxpot.regions.sharded.halo import HaloExchange, plan_exchange
from jaxpot.regions.sharded.partition import Partition, by_device, per_device
from jaxpot.regions.terms import BulkMove, Terms

NEEDS_ONE_DEVICE = (
    "this needs the whole region graph on one device: build it without mesh=. jp.solve, jp.diffuse"
    " and what is built on them take a sharded graph"
)


@final
class ShardedTerms(Terms):
    """Each device has ordinary terms, which read its own factors and those that it receives.

    Attributes:
        exchanges: one for each table of `shapes` that is in some region.
        counts: the factors of each table. `shapes` has them padded, so that they split evenly.
    """

    exchanges: dict[int, HaloExchange]
    counts: tuple[int, ...] = eqx.field(static=True)
    mesh: Mesh = eqx.field(static=True)

    def __init__(self, terms: Terms, partitions: Sequence[BlockPartition], mesh: Mesh) -> None:
        self.pack, self.unpacked, self.scattered_tables = (
            None,
            terms.unpacked,
            terms.scattered_tables,
        )
        self.structured, self.has_every_variable = terms.structured, terms.has_every_variable
        self.counts, self.mesh = tuple(shape[-1] for shape in terms.shapes), mesh
        counts, devices = np.array(self.counts), mesh.size
        chunks = -(-counts // devices)
        self.shapes = tuple(
            (*shape[:-1], devices * chunk)
            for shape, chunk in zip(terms.shapes, chunks.tolist(), strict=True)
        )
        # The factors of all tables, numbered end to end.
        firsts, readers = sets.offsets(counts), np.zeros(counts.sum(), np.int32)
        bulk = []
        for move in terms.bulk:
            regions = moved = partitions[move.block].regions
            if move.regions is not None:
                moved = Partition.by_owner(regions.owner[move.regions], devices)
            factors = np.arange(counts[move.group]) if move.factors is None else move.factors
            factors = firsts[move.group] + np.asarray(factors)
            readers[factors] = moved.owner
            bulk.append((move, moved, factors))
        tables = np.array(terms.scattered_tables, int)
        entries = np.array([math.prod(terms.shapes[table][:-1]) for table in tables], int)
        starts, scattered = sets.offsets(entries * counts[tables]), []
        for block, (read, written) in zip(partitions, terms.scattered, strict=True):
            which = np.searchsorted(starts, read, side="right") - 1
            entry, factor = np.divmod(np.asarray(read) - starts[which], counts[tables[which]])
            factors = firsts[tables[which]] + factor
            readers[factors] = block.tables.owner[written]
            scattered.append((which, entry, factors, block.tables.local[written]))

        self.exchanges, places, lengths = {}, np.zeros_like(readers), np.zeros_like(counts)
        for table in sorted({*terms.scattered_tables, *(move.group for move in terms.bulk)}):
            each, chunk = np.arange(counts[table]), int(chunks[table])
            given = Partition(each // chunk, each % chunk, devices, chunk)
            self.exchanges[table], places[firsts[table] + each], halo = plan_exchange(
                given, each, readers[firsts[table] + each], mesh.axis_names
            )
            lengths[table] = chunk + halo + 1

        # Padding reads the zero at the end of an extended table.
        def local_bulk(move: BulkMove, moved: Partition, factors: np.ndarray) -> BulkMove:
            regions = move.regions
            if regions is not None:
                regions = indices(
                    moved.split(partitions[move.block].regions.local[regions], 0).ravel()
                )
            read = moved.split(places[factors], lengths[move.group] - 1)
            return dataclasses.replace(move, factors=indices(read.ravel()), regions=regions)

        def local_scattered(moves: tuple[np.ndarray, ...]) -> tuple[Array, Array]:
            which, entry, factors, written = moves
            moved, widths = Partition.by_owner(readers[factors], devices), lengths[tables]
            read = sets.offsets(entries * widths)[which] + entry * widths[which] + places[factors]
            read = moved.split(read, entries @ widths - 1)
            return indices(read.ravel()), indices(moved.split(written, 0).ravel())

        self.bulk = tuple(local_bulk(*move) for move in bulk)
        self.scattered = tuple(map(local_scattered, scattered))

    def add_to(self, tables: Tables, terms: Sequence[Array]) -> Tables:
        def add(own: ShardedTerms, tables: Tables, terms: dict[int, Array]) -> Tables:
            extended: Any = {table: own.exchanges[table].extend(terms[table]) for table in terms}
            return Terms.add_to(own, tables, extended)

        # Only `solve` and `diffuse` pad their inputs, and leave the shardings to the compiler.
        padded = all(terms[table].shape == self.shapes[table] for table in self.exchanges)
        if not (padded and get_abstract_mesh().are_all_axes_auto):
            raise ValueError(NEEDS_ONE_DEVICE)
        used, spec = {table: terms[table] for table in self.exchanges}, by_device(self.mesh)
        specs = spec, spec, {table: by_device(self.mesh, used[table].ndim - 1) for table in used}
        return per_device(self.mesh, add, self, tables, used, specs=specs)
