import pytest
import support.reported_faults  # noqa: F401 (fills CASES)
from support.case import CASES, ROUTES, check

pytestmark = pytest.mark.slow


@pytest.mark.filterwarnings("ignore:Pumice runs these operators")
@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("name", CASES)
def test_case(name, route):
    check(name, route)
