"""Finds a program in JAX's compilation cache without lowering it, and the step without tracing it.

JAX's key is a hash of the lowered program. So the attempt that lowers one leaves an entry in that
cache with JAX's key, how to call the executable, and a fingerprint of all that went into it. The
executable is not copied: on CPU, one that came from the cache cannot be serialized again.

In a gang, only rank 0 writes JAX's entries, or none does. There, the entry holds the executable.
"""

import contextlib
import hashlib
import io
import os
import pickle
import secrets
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np
from jax._src import compilation_cache
from jax._src.compilation_cache_interface import CacheInterface
from jaxlib import xla_client

from quadriga.train.analysis.fingerprint import fingerprint
from quadriga.train.core.gang import Gang
from quadriga.train.parallel.footprint import footprint_of

# These name a place that is new in each attempt, and change no program.
_ATTEMPTS_OWN_OPTIONS = ("jax_hlo_source_file_canonicalization_regex", "jax_mtls_")
_VARIABLES = ("XLA_", "JAX_", "LIBTPU_", "TF_", "NVIDIA_TF32_")
"""The prefixes of the environment variables that steer the compiler."""
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class _Entry(NamedTuple):
    fingerprint: str
    compilation: int
    """A random number that is the same in the entries that a gang's hosts compiled together."""
    executable: bytes | tuple[str, bytes]
    """Compressed, or else its key in JAX's cache and its compile options."""
    device_ids: list[int]
    call: bytes
    """The pickled rest of a `Compiled`: its arguments' and results' types and shardings."""
    footprint_bytes: int | None
    """Of a step on a CPU. Asking the executable would take a tenth of a restart."""


class _Lookup(NamedTuple):
    jax_key: str
    compile_options: bytes
    was_found: bool


class _Loaded(NamedTuple):
    program: Any
    compilation: int
    footprint_bytes: int | None


class ProgramCache:
    """In a gang, asking for a program is a collective: all hosts load it, or all compile it."""

    def __init__(self, job: str | None, gang: Gang, store: CacheInterface | None) -> None:
        """`job` is a digest of what is known before the task runs: code, settings and machine.

        A host that lacks it, or a `store`, keeps no programs.
        """
        self._job, self._gang, self._store = job, gang, store
        self._backend = gang.devices[0].client
        self._devices = {device.id: device for device in gang.devices}
        self._ahead: dict[int, Future[Any]] = {}
        """By its compilation, the executable that another thread is loading."""
        self._running: Any = None
        """In a gang, the results of the newest call of a `traced` function."""

    def load_step_ahead(self) -> None:
        """Starts to load the step's executable, which on a CPU takes about as long as planning.

        `step` still uses it only if the fingerprint fits.
        """
        if (
            self._job
            and self._backend.platform == "cpu"
            and (entry := self._entry(_step_name(None)))
        ):
            pool = ThreadPoolExecutor(1, thread_name_prefix="load")
            self._ahead[entry.compilation] = pool.submit(self._executable, entry)
            pool.shutdown(wait=False)

    def step(
        self,
        length: int | None,
        lower: Callable[[], Any],
        arguments: tuple[Any, Any],
        made_of: str | None,
    ) -> tuple[Any, int | None]:
        """Loads a step: a program that takes the state first, and returns the new state first.

        `made_of` has to cover all that its trace depends on. The program is None if it has to be
        called through jit, and is then kept for the next attempt if it can be. With it come the
        bytes that it needs on each CPU device, if those are known.
        """
        state, name = arguments[0], _step_name(length)
        expected = self._expected(made_of, arguments)
        loaded = self._load(name, expected, arguments, lambda others: (state, *others))
        self._ahead.clear()
        all_loaded, compilation = self._agree(loaded, expected, arguments)
        if loaded and all_loaded:
            return loaded.program, loaded.footprint_bytes
        if not (expected and compilation):
            return None, None
        compiled, lookups = _compile(lower())
        needed = footprint_of(compiled).total if self._backend.platform == "cpu" else None
        if _fits_its_own_result(compiled, state):
            others = jax.tree.map(lambda _: 0, tuple(compiled.out_info[1:]))
            self._keep(name, expected, compilation, compiled, lookups, others, needed)
        return None, needed

    def traced(self, name: str, jitted: Any, made_of: Any) -> Any:
        """Wraps a function whose programs are told by their own traces, and by `made_of`."""
        by_types: dict[str, Any] = {}

        def call(leaves: Any, inputs: Any) -> Any:
            if (types := repr(_types(inputs))) not in by_types:
                by_types[types] = self._by_trace(name + types, jitted, (leaves, inputs), made_of)
            results = by_types[types](leaves, inputs)
            self._running = results if self._gang.size > 1 else None
            return results

        return call

    def kept_value(self, name: str, made_of: str | None) -> Any:
        """What `keep_value` was last given under this name, if it was made of the same."""
        expected = self._expected(made_of, ())
        kept = self._read(name) if expected else None
        return kept[1] if kept and kept[0] == expected else None

    def keep_value(self, name: str, made_of: str | None, value: Any) -> None:
        if expected := self._expected(made_of, ()):
            with contextlib.suppress(Exception):  # As in `_keep`, it costs only time.
                self._write(name, (expected, value))

    def _by_trace(self, name: str, jitted: Any, arguments: tuple[Any, Any], made_of: Any) -> Any:
        traced = jitted.trace(*arguments)
        expected = self._expected(fingerprint(traced.jaxpr, made_of), arguments)
        loaded = self._load(name, expected, arguments, lambda _: traced.out_info)
        all_loaded, compilation = self._agree(loaded, expected, arguments)
        if loaded and all_loaded:
            return loaded.program
        if expected and compilation:
            self._keep(name, expected, compilation, *_compile(traced.lower()), ())
        return jitted

    def _agree(
        self, loaded: _Loaded | None, expected: str | None, arguments: Any
    ) -> tuple[bool, int]:
        """Whether all hosts have loaded one compilation, and a new one's number if all can keep it.

        A GPU that compiles waits for its peers' share of the autotuning. Hosts whose executables
        were compiled apart may differ, and then hang in their collectives.
        """
        if self._gang.size > 1:  # Overlapping collectives deadlock.
            jax.block_until_ready((arguments, self._running))
        number = 1 + secrets.randbelow(2**31 - 1) if expected else 0
        held, new = zip(
            *self._gang.gather(loaded.compilation if loaded else 0, number), strict=True
        )
        return all(held) and len(set(held)) == 1, min(new)

    def _expected(self, made_of: str | None, arguments: Any) -> str | None:
        """Adds the arguments' names and types, and the options, which a task may have changed."""
        # Profile-guided optimisation compiles again after some calls, which only jit can do.
        if not (made_of and self._job and self._store) or jax.config.values.get("jax_enable_pgle"):
            return None
        options = {
            name: repr(value)
            for name, value in jax.config.values.items()
            if not name.startswith(_ATTEMPTS_OWN_OPTIONS)
        }
        options |= {name: text for name, text in os.environ.items() if name.startswith(_VARIABLES)}
        parts = made_of, _types(arguments), sorted(options.items())
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def _key(self, name: str) -> str:
        return f"quadriga-{hashlib.sha256(f'{self._job} {name}'.encode()).hexdigest()}"

    def _load(
        self, name: str, expected: str | None, arguments: Any, results: Callable[[Any], Any]
    ) -> _Loaded | None:
        """Returns None unless the entry is whole, is for this program, and has its executable.

        `results` makes a tree like the program's results from what `_keep` was given.
        """
        if not expected or not (entry := self._entry(name)) or entry.fingerprint != expected:
            return None
        # Whatever is wrong with an entry, compiling replaces it.
        with contextlib.suppress(Exception):
            if not (executable := self._loaded_ahead(entry) or self._executable(entry)):
                return None
            unpickler = _Unpickler(io.BytesIO(entry.call))
            unpickler.objects = {"executable": executable, "backend": self._backend} | self._devices
            unloaded, infos, constants, others = unpickler.load()
            args_info = jax.tree.unflatten(jax.tree.structure((arguments, {})), infos)
            out_tree = jax.tree.structure(results(others))
            program = jax.stages.Compiled(unloaded.load(), constants, args_info, out_tree)
            return _Loaded(program, entry.compilation, entry.footprint_bytes)
        return None

    def _entry(self, name: str) -> _Entry | None:
        fields = self._read(name)
        return _Entry(*fields) if fields else None

    def _read(self, name: str) -> Any:
        """Returns None for what is missing or damaged."""
        with contextlib.suppress(Exception):
            stored = (self._store.get(self._key(name)) if self._store else None) or b""
            checksum, body = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
            if hashlib.sha256(body).digest() == checksum:
                return pickle.loads(body)
        return None

    def _write(self, name: str, value: Any) -> None:
        assert self._store
        body = pickle.dumps(value)
        self._store.put(self._key(name), hashlib.sha256(body).digest() + body)

    def _loaded_ahead(self, entry: _Entry) -> Any:
        # That load may have failed for lack of a kernel which the task has registered since.
        loading = self._ahead.get(entry.compilation)
        return loading.result() if loading and not loading.exception() else None

    def _executable(self, entry: _Entry) -> Any:
        devices = xla_client.DeviceList(tuple(self._devices[id_] for id_ in entry.device_ids))
        if isinstance(entry.executable, bytes):
            serialized = compilation_cache.decompress_executable(entry.executable)
            return self._backend.deserialize_executable(serialized, executable_devices=devices)
        key, options = entry.executable
        parsed = xla_client.CompileOptions.ParseFromString(options)
        return _jax_lookup(key, parsed, self._backend, devices)[0]

    def _keep(
        self,
        name: str,
        expected: str,
        compilation: int,
        compiled: Any,
        lookups: list[_Lookup],
        others: Any,
        footprint_bytes: int | None = None,
    ) -> None:
        # A full disk, or a part that cannot be pickled, costs the next attempt only time.
        with contextlib.suppress(Exception):
            unloaded = compiled._executable._unloaded_executable
            if unloaded.host_callbacks or unloaded.mut:
                return
            executable: bytes | tuple[str, bytes]
            if self._gang.size > 1 and not any(lookup.was_found for lookup in lookups):
                serialized = unloaded.xla_executable.serialize()
                executable = compilation_cache.compress_executable(serialized)
            else:
                [(key, options, _)] = lookups
                executable = key, options
            # JAX's subclass of NumPy's array does not survive pickling.
            given = compiled._params.const_args
            constants = [np.asarray(x) if isinstance(x, np.ndarray) else x for x in given]
            call = io.BytesIO()
            _Pickler(call).dump((unloaded, jax.tree.leaves(compiled.args_info), constants, others))
            device_ids = [device.id for device in unloaded.device_list]
            entry = _Entry(
                expected, compilation, executable, device_ids, call.getvalue(), footprint_bytes
            )
            self._write(name, tuple(entry))


class _Pickler(pickle.Pickler):
    def persistent_id(self, obj: Any) -> str | int | None:
        if isinstance(obj, xla_client.LoadedExecutable):
            return "executable"
        if isinstance(obj, xla_client.Client):
            return "backend"
        return obj.id if isinstance(obj, xla_client.Device) else None


class _Unpickler(pickle.Unpickler):
    objects: dict[Any, Any]

    def persistent_load(self, pid: str | int) -> Any:
        return self.objects[pid]


_jax_lookup = compilation_cache.get_executable_and_time


def _step_name(length: int | None) -> str:
    return f"step {length}"


def _compile(lowered: Any) -> tuple[Any, list[_Lookup]]:
    with _noting_lookups() as lookups:
        return lowered.compile(), lookups


@contextlib.contextmanager
def _noting_lookups() -> Iterator[list[_Lookup]]:
    """Collects what this thread asks JAX's cache for. JAX has no public way to learn a key."""
    lookups, thread = [], threading.current_thread()

    def lookup(key: str, options: Any, *rest: Any, **named: Any) -> Any:
        found: tuple[Any, Any] = None, None
        try:
            found = _jax_lookup(key, options, *rest, **named)
        finally:  # JAX compiles, and replaces the entry, if that fails.
            if threading.current_thread() is thread:
                lookups.append(_Lookup(key, options.SerializeAsString(), found[0] is not None))
        return found

    compilation_cache.get_executable_and_time = lookup  # type: ignore[assignment]
    try:
        yield lookups
    finally:
        compilation_cache.get_executable_and_time = _jax_lookup


def _fits_its_own_result(compiled: Any, state: Any) -> bool:
    """If it does not, jit compiles another program for the second step."""
    new_state, given = compiled.out_info[0], jax.tree.leaves(state)
    structure: Any = jax.tree.structure(state)
    if structure != jax.tree.structure(new_state):
        return False
    pairs = zip(jax.tree.leaves(compiled.output_shardings[0]), given, strict=True)
    is_placed_alike = all(new.is_equivalent_to(old.sharding, old.ndim) for new, old in pairs)
    return is_placed_alike and _types(new_state) == _types(state)


def _types(tree: Any) -> list[str]:
    types = ((path, jax.typeof(leaf)) for path, leaf in jax.tree.leaves_with_path(tree))
    return [f"{jax.tree_util.keystr(path)} {x.dtype} {x.shape} {x.weak_type}" for path, x in types]
