"""JIT compilation works without a writable cache directory."""

from numba.core.caching import CacheImpl

from sparsedeploy.estimators.jit import make_jit_decorator


def double_value(x):
    return 2 * x


def test_function_compiles_without_writable_cache(monkeypatch):
    assert make_jit_decorator()(double_value).stats.cache_path
    monkeypatch.setattr(CacheImpl, "_locator_classes", [])  # As with a read-only directory.
    compiled = make_jit_decorator()(double_value)
    assert compiled(21) == 42 and compiled.stats.cache_path is None
