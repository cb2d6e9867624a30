from rigs import many_clients


def test_sixty_four_clients_copy_at_once_in_opposite_directions():
    with many_clients.local_cluster() as cluster:
        assert many_clients.copy_at_once(cluster, rounds=2) == 64
