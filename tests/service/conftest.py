from tests.full_disk import small_disk  # noqa: F401
