"""How often each candidate wins on bootstrap samples."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from jaxlik.engine.runtime.progress import Progress
from jaxlik.errors import check_whole
from jaxlik.inference import draws
from jaxlik.selection.problem import SelectionProblem
from jaxlik.selection.ranking import Ranking
from jaxlik.selection.resampling import Piece, Resample, in_groups, need_rows, replicates


def frequencies(problem: SelectionProblem, ranking: Ranking, count: int, seed: int) -> Any:
    """A row for each candidate that ever wins, and for the winner. A candidate of None counts samples with none."""
    import pandas as pd

    check_whole("replicates", count, 1)
    check_whole("seed", seed, 0)
    need_rows([plan.base for plan in problem.plans], "The bootstrap")
    dataset, criterion = problem.dataset, ranking.criterion
    members = np.bincount(ranking.fitted.source) * ranking.has_winner
    wins = Counter({(source, label): count if label is None else 0 for source, label in enumerate(ranking.winners)})
    # Copies of one row in different folds would let a candidate see the rows that it is tested on.
    ties_copies = criterion.name == "cv" and dataset.cluster is None and dataset.lags is None
    # Every key gets the streams of a lone fit's bootstrap, so that its result does not depend on the other keys.
    streams = draws.streams(seed, np.zeros(1, int), np.arange(count))

    def samples() -> Iterator[tuple[Piece, ...]]:
        for source in np.flatnonzero(ranking.has_winner).tolist():
            for piece in replicates(Piece.whole(dataset, source), dataset.lags, streams):
                if ties_copies and piece.count is None:
                    piece = piece._replace(cluster=np.unique(piece.rows, return_inverse=True)[1])
                elif criterion.name == "cv" and dataset.cluster is not None:
                    piece = piece._replace(
                        cluster=np.unique(np.asarray(dataset.cluster)[piece.rows], return_inverse=True)[1]
                    )
                yield (piece,)

    with Progress(int(members.sum()) * count, "Resampling") as progress:
        for group in in_groups(samples(), members):
            resample = Resample.of(dataset, [piece for (piece,) in group])
            if dataset.keys is not None:
                resample = replace(resample, dataset=replace(resample.dataset, keys=dataset.keys[resample.parents]))
            again = problem.on(resample)
            rule = criterion if criterion.name == "custom" else again.criterion(criterion.name, criterion.folds)
            wins.update(zip(resample.parents, Ranking.of(again.run(rule, progress), rule).winners))
    rows = sorted(wins, key=lambda pair: (pair[0], -wins[pair]))
    columns = {} if dataset.keys is None else {"key": dataset.keys[[source for source, _ in rows]]}
    columns["candidate"] = np.array([label for _, label in rows], object)
    return pd.DataFrame(columns | {"frequency": np.array([wins[pair] for pair in rows]) / count})
