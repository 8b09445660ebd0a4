import itertools

from lmcache_ascend.core.ages import DeviceAges


def keys(name, count):
    return [f"{name} {index}".encode() for index in range(count)]


def test_each_chunk_has_the_time_of_the_device_the_load_or_the_request():
    ages = DeviceAges(100, itertools.count(1000).__next__)
    assert ages.admit(keys("a", 2), 0, 0, 0).first(2) == [1001, 1001]
    assert ages.admit(keys("a", 5), 2, 4, 7).first(6) == [1001, 1001, 7, 7, 1002, 1002]
    assert ages.admit(keys("a", 5), 5, 0, 0).first(5) == [1001, 1001, 7, 7, 1002]


def test_it_remembers_twice_the_device_and_takes_what_it_forgot_for_old():
    ages = DeviceAges(5000, itertools.count(1000).__next__)
    for name in range(400):
        ages.admit(keys(name, 100), 0, 0, 0)
    assert all(ages.knows(key) for name in range(300, 400) for key in keys(name, 100))
    assert not ages.knows(keys(150, 1)[0])
    assert ages.admit(keys(150, 2), 2, 0, 0).first(2) == [1000, 1000]
