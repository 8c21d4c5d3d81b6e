import pytest


@pytest.fixture(scope="session", autouse=True)
def shared_bundles(get_cached_directory):
    """Share the cache of `benchmarks.bundles` between workers, so that each bundle is trained once per run."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CHIPNODE_BUNDLES", str(get_cached_directory("bundles", lambda directory: None)))
        yield
