"""Random object graphs and mutations, isolated against plain; and functions and classes against cloudpickle."""

import pytest

FRESH = "%%isolate --backend fresh"
GRAPHS = """
import collections, random, numpy as np, torch

class Box:
    pass

class Slots:
    __slots__ = ('a', 'b')

def grow(rng, pool):
    pick = lambda: rng.choice(pool) if pool and rng.random() < 0.7 else rng.choice([1, 2.5, 'x', None, b'y'])
    views = [x for x in pool if isinstance(x, (np.ndarray, torch.Tensor)) and len(x) > 1]
    makers = [
        lambda: [pick(), pick()], lambda: {'k': pick()}, lambda: (pick(), pick()), Box, Slots, lambda: {1, 2},
        lambda: collections.deque([pick()], 3), lambda: collections.OrderedDict(a=pick()), lambda: bytearray(2),
        lambda: np.arange(6.0), lambda: torch.arange(6.0), lambda: (lambda held=pick(): held),
        lambda: rng.choice(views)[1:] if views else [], lambda: {Box(): pick()},
    ]
    return rng.choice(makers)()

def mutate(rng, pool):
    target, value = rng.choice(pool), rng.choice(pool) if rng.random() < 0.6 else grow(rng, pool)
    if isinstance(target, (list, collections.deque)):
        target.append(value) if rng.random() < 0.7 or not target else target.pop()
    elif isinstance(target, dict):
        target.pop(key := rng.choice('abk'), None)
        target.update({key: value} if rng.random() < 0.7 else {})
    elif isinstance(target, (Box, Slots)):
        setattr(target, rng.choice('ab'), value)
    elif isinstance(target, (np.ndarray, torch.Tensor, bytearray)):
        target[-1] = rng.randrange(99)
    elif isinstance(target, set):
        target ^= {rng.randrange(4)}
    elif callable(target):
        target.__defaults__ = (value,)

def build(seed):
    rng, pool = random.Random(seed), []
    for _ in range(25):
        pool.append(grow(rng, pool))
        mutate(rng, pool)
    return pool

def play(seed, pool):
    rng = random.Random(-seed)
    for _ in range(30):
        mutate(rng, pool)
        if rng.random() < 0.3:
            pool[rng.randrange(len(pool))] = grow(rng, pool)

def shape(roots):
    '''The graph with each object numbered as it is met, and shared memory shown by writing to it.'''
    numbers, rows, pending = {}, [], [roots]
    def name(x):
        if x is None or isinstance(x, (int, float, str, bytes)):
            return repr(x)
        if id(x) not in numbers:
            numbers[id(x)] = len(numbers)
            pending.append(x)
        return numbers[id(x)]
    for x in pending:
        if isinstance(x, (np.ndarray, torch.Tensor)):
            parts = x.tolist()
            x += 1
        elif isinstance(x, dict): parts = [*x, *x.values()]
        elif isinstance(x, (Box, Slots)): parts = [getattr(x, 'a', 'unset'), getattr(x, 'b', 'unset')]
        elif callable(x): parts = x.__defaults__
        else: parts = sorted(x) if isinstance(x, set) else x
        rows.append((type(x).__name__, [name(part) for part in parts]))
    return rows

SEEDS = range(1, 201)
pools, copies = [build(seed) for seed in SEEDS], [build(seed) for seed in SEEDS]
unnamed, unnamed_copies = [list(pool) for pool in pools], [list(pool) for pool in copies]
for seed, pool in zip(SEEDS, copies):
    play(seed, pool)
"""


def test_random_graphs(shared_kernel):
    shared_kernel.ok(GRAPHS)
    result = shared_kernel.ok(f"""
        {FRESH}
        for seed, pool in zip(SEEDS, pools):
            play(seed, pool)
        """)
    assert result.added == []
    differing = "[s for s, a, b, c, d in zip(SEEDS, pools, unnamed, copies, unnamed_copies) if shape([a, b]) != shape([c, d])]"
    assert shared_kernel.evaluate(differing) == []


ROWS = """
import random
class Row:
    def __init__(self, i): self.i = i
def build(size):
    rows = [{'id': i, 'name': f'n{i}', 1.5: None} for i in range(size)] + [{} for _ in range(300)]
    return rows, [{'tags': [i]} for i in range(size)], [Row(i) for i in range(size)], [f'w{i}' for i in range(size)]
def edit(which, rng, rows, nested, objects, words):
    at, other = rng.randrange(2000), rng.randrange(2000)
    [
        lambda: rows[at].update(id=True if rows[at].get('id') == 1 else -0.0), lambda: rows[at].pop('name', 0),
        lambda: rows[at].update(id=rows[at].pop('id', 0)), lambda: rows[at].clear(), lambda: rows[-1 - at % 300].update(a=1),
        lambda: rows[at].update(alias=words), lambda: rows.__setitem__(at, dict(rows[at])), lambda: rows.append(rows[at]),
        lambda: nested[at]['tags'].append(rows[other]), lambda: nested[at].update(tags=[]), lambda: setattr(objects[at], 'i', 'x'),
        lambda: words.__setitem__(at, 'new'), lambda: words.insert(at, words.pop(other)), lambda: words.append(1),
        lambda: [row.update(all=at) for row in rows], lambda: rows.extend({'new': i} for i in range(300)), lambda: None,
    ][which]()
def play(seed, data):
    rng = random.Random(seed)
    for which in [seed, *rng.choices(range(17), k=seed % 3)]:
        edit(which, rng, *data)
def shape(data, held):
    numbers = {id(data[3]): 'words'}
    name = lambda x: numbers.setdefault(id(x), len(numbers)) if type(x) in (dict, list) else repr(x)
    dicts = [*data[0], *held, *data[1], *map(vars, data[2])]
    return [(name(d), list(d), [*map(name, d.values()), *map(name, d.get('tags', ()))]) for d in dicts], data[3]
data, copy = build(2100), build(2100)
held, copy_held = list(data[0]), list(copy[0])
"""


def test_random_edits_to_a_dataset(shared_kernel):
    shared_kernel.ok(ROWS)
    for seed in range(17):  # Each edit comes first once.
        assert shared_kernel.ok(f"{FRESH}\nplay({seed}, data)").added == []
        assert shared_kernel.evaluate(f"play({seed}, copy) or shape(data, held) == shape(copy, copy_held)"), (
            seed
        )


def test_rows_that_hold_arrays_or_belong_to_a_module(shared_kernel):
    (shared_kernel.folder / "own_rows.py").write_text(
        "".join(f"r{i} = {{'n': {i}}}\n" for i in range(300)) + "def read(own=r7): return own"
    )
    shared_kernel.ok("""
        import numpy as np, own_rows as module
        module.r7['n'] = 'kernel'
        """)
    result = shared_kernel.ok(f"""
        {FRESH}
        module.r8['n'] = 0
        module.read()['n']
        """)
    assert result.value == "'kernel'"
    shared_kernel.ok("rows = [{'a': np.zeros(1)} for _ in range(300)]")
    shared_kernel.ok(f"{FRESH}\nrows[5]['a'][0] = 2")
    assert shared_kernel.evaluate("module.r8, float(rows[5]['a'][0])") == ({"n": 0}, 2)


# Each is made in a child, and the probe must give what it gives for cloudpickle's copy.
SUPPORTED = {
    "(lambda n: lambda x, *, y=2: x * y + n)(3)": "value(1)",
    "type('Dynamic', (dict,), {'size': property(len), 'make': classmethod(lambda c: c(a=1))})": "value.make().size",
    "collections.namedtuple('P', 'x y')(1, [2])": "repr(value._replace(x=5))",
    "enum.Enum('E', 'a b').b": "value.name, value.value, len(type(value))",
    "functools.partial(operator.add, 2)": "value(3)",
    "operator.attrgetter('real'), operator.itemgetter(1), operator.methodcaller('upper')": "value[0](1), value[1]('ab'), value[2]('a')",
    "types.MappingProxyType({'a': 1}), {'a': 1}.items()": "dict(value[0]), list(value[1])",
    "logging.getLogger('shared.name')": "value is logging.getLogger('shared.name')",
    "types.ModuleType('made_up', 'text')": "value.__name__, value.__doc__",
    "typing.Dict[str, typing.List[int]], typing.TypeVar('T', bound=int)": "repr(value), value[1].__bound__.__name__",
    "weakref.WeakSet([int]), type(None), type(NotImplemented), dict.fromkeys, [].append": "len(value[0]), repr(value[1:3]), value[3]('a')",
    "dataclasses.make_dataclass('D', [('x', int, 4)])()": "dataclasses.astuple(value)",
}


@pytest.mark.parametrize("maker", SUPPORTED)
def test_all_that_cloudpickle_carries(shared_kernel, maker):
    shared_kernel.ok(
        "import cloudpickle, collections, dataclasses, enum, functools, logging, operator, types, typing, weakref"
    )
    shared_kernel.ok(f"value = cloudpickle.loads(cloudpickle.dumps(({maker})))")
    expected = shared_kernel.evaluate(SUPPORTED[maker])
    assert shared_kernel.ok(f"{FRESH}\nvalue = {maker}").added == []
    assert shared_kernel.evaluate(SUPPORTED[maker]) == expected
    assert shared_kernel.ok(f"{FRESH}\nprint(repr(({SUPPORTED[maker]})))").stdout == f"{expected!r}\n"
