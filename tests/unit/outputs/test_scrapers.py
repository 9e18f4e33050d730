"""How long a job's end waits for its last scrape."""

import pytest

from train_exporter.outputs.http.scrapers import Scrapers


def scraped(is_prometheus=True, **times):
    scrapers = Scrapers()
    for name, moments in times.items():
        for moment in moments:
            scrapers.add(name, is_prometheus, moment)
    return scrapers


def test_each_replica_must_see_the_end():
    scrapers = scraped(a=[0, 15, 30], b=[7, 22])
    assert scrapers.last_due(25) == pytest.approx(22 + 15, abs=2)
    scrapers.add("b", True, 37)
    assert scrapers.last_due(25) is None


def test_one_scrape_promises_another_only_if_it_came_from_prometheus():
    assert scraped(a=[0]).last_due(5) == pytest.approx(30, abs=4)
    assert scraped(is_prometheus=False, a=[0]).last_due(5) is None


def test_a_scraper_that_is_rare_or_long_gone_holds_nothing_up():
    assert scraped(a=[0, 300]).last_due(310) is None
    assert scraped(a=[0, 15]).last_due(310) < 310


@pytest.mark.parametrize(("moments", "seconds"), [([60], 0), ([10, 60], 0), ([20, 21, 60], 20), ([30, 45, 60], 15)])
def test_another_user_of_the_node_is_awaited_only_once_it_has_made_a_habit_of_scraping(moments, seconds):
    scrapers = Scrapers()
    for moment in moments:
        scrapers.add("a", True, moment, is_neighbour=True)
    assert max(scrapers.last_due(60.1) or 0, 60) - 60 == pytest.approx(seconds, abs=0.5)


def test_passing_callers_do_not_push_out_a_scraper():
    scrapers = scraped(a=[0, 15])
    for number in range(100):
        scrapers.add(number, True, 16, is_neighbour=True)
    assert scrapers.last_due(20) == pytest.approx(30, abs=2)


def test_many_callers_are_forgotten_oldest_first():
    scrapers = scraped(**{f"caller {number}": [number] for number in range(1000)})
    assert len(scrapers.scrapes) == 32
    assert min(scrapers.scrapes.values()) == (968,)
