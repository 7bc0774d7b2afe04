"""One tick: look at the job, carry its work to the store, and launch the next.

Only supervisors write to the store, and jobs never do. Any number of supervisors may run at once, or die at any line.
"""

from training.campaign.decide import Launch, decide
from training.campaign.launching import launch
from training.campaign.site import Site
from training.campaign.spec import Campaign
from training.campaign.state import State
from training.campaign.watching import watch
from training.errors import InputError


def supervise(site: Site) -> State:
    if not (state := site.store.read()):
        site.store.replace(site.cargo.begin())  # or another supervisor's has come first
        state = site.update(lambda state: state)
    require_same_recipe(site.campaign, state)
    if job := state.leased:
        state = watch(site, job, state)
    for job in state.jobs:
        if job.outcome != "running" and not job.cleared and site.sees(job):
            state = site.settle(job) or state
    for _ in site.platforms:  # each that fails hands over to the next
        if not (
            state.wants_job and isinstance(offer := decide(site.campaign, state, site.clock(), site.platforms), Launch)
        ):
            break
        state = launch(site, offer.platform)
    return state


def require_same_recipe(campaign: Campaign, state: State) -> None:
    if state.recipe != campaign.recipe:
        raise InputError(
            f"The campaign {campaign.spec.name} began with another stage, target or recipe. Put those back, or give "
            "it another name. Caps, platforms and intervals may change."
        )
