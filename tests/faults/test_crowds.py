from benchmarks import endurance


def test_sixty_four_clients_copy_at_once_in_opposite_directions():
    with endurance.local_cluster() as cluster:
        (result,) = endurance.copy_at_once(cluster, rounds=2)
    assert result.value == 64
