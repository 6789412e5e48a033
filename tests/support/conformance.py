"""What the supervisor relies on in any provider."""

import secrets

from podguard.model.offer import Terms
from podguard.providers.provider import Hints, PodRequest, PodState

from . import eventually


def request_for(provider, image):
    terms = provider.accept(Terms(names_an_image=bool(image)))
    offer = next(each for each in provider.offers(terms, Hints()) if each.stock != "none")
    command = ("/bin/sh", "-c", 'echo "said $WORD $1"; exec sleep 600', "sh", "it's $1")
    name = f"podguard-test-{secrets.token_hex(4)}"
    return PodRequest(name, image, offer, terms, command, {"WORD": "hello"})


def a_pod_runs_its_command_stops_starts_and_is_deleted(provider, image):
    request = request_for(provider, image)
    pod = provider.create(request).id

    def reaches(state):
        return eventually(
            lambda: (found := provider.get(pod, urgent=True)).state is state and found
        )

    running = reaches(PodState.RUNNING)
    assert running.name == request.name
    assert running.address
    eventually(lambda: "said hello it's $1" in provider.logs(pod))
    if provider.capabilities.can_stop:
        provider.stop(pod)
        reaches(PodState.STOPPED)
        provider.start(pod)
        reaches(PodState.RUNNING)
    assert (provider.delete(pod), provider.get(pod), provider.delete(pod)) == (True, None, False)


def the_list_has_every_pod_by_name(provider, image):
    requests = (request_for(provider, image) for _ in range(3))
    created = {request.name: provider.create(request).id for request in requests}
    assert created.items() <= {pod.name: pod.id for pod in provider.pods()}.items()
    for pod in created.values():
        provider.delete(pod)
    assert not created.keys() & {pod.name for pod in provider.pods()}


CHECKS = [a_pod_runs_its_command_stops_starts_and_is_deleted, the_list_has_every_pod_by_name]
