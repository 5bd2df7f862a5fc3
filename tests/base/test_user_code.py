import gin

from compiler_opt.base import user_code
from compiler_opt.rl.settings import Collect
from tests import own_parts


def test_our_own_modules_are_not_sent_as_the_users(own_code):
    """A worker would import them again, and its errors would then be of other classes."""
    try:
        gin.parse_config([own_code(own_parts.CONTRARY), "Collect.runner = @Contrary"])
        assert list(user_code.of(Collect, "runner").sources) == ["mine"]
    finally:
        gin.clear_config()
