import sparring


def test_a_greedy_evaluation_asks_for_temperature_0_and_leaves_the_policy_as_it_was(server):
    policy = sparring.load_policy(f"api:small@{server.url}(temperature=0.7)")
    found = sparring.eval("kuhn", policy, tasks=2, greedy=True)
    assert ({body["temperature"] for body in server.bodies}, policy.temperature, found.notes) == ({0}, 0.7, [])
