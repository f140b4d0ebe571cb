from sidebranch_kernels import TreeLayout


def unpacked(draw, runs, paths, count=None):
    """Returns the layout in which each run has a tile to itself."""
    tiles = [[at, at + 1, position + 1] for at, (_, _, position, _) in enumerate(runs)]
    return TreeLayout(*map(draw.indices, (runs, tiles, [count or len(tiles)], list(paths))))
