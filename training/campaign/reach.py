"""What a supervisor can reach from where it runs. Each client is imported only if the campaign uses it."""

import socket
from pathlib import Path

from training.campaign.cargo import Cargo
from training.campaign.platforms.platform import Platform
from training.campaign.site import Site
from training.campaign.spec import Campaign, PlatformSpec, Spec
from training.campaign.stores.store import Store
from training.errors import InputError
from training.workspace import Workspace


def site_of(campaign: Campaign, workspace: Workspace, in_cloud: bool) -> Site:
    store = store_of(campaign.spec, in_cloud)
    usable = [each for each in campaign.spec.platforms if not (in_cloud and each.kind == "local")]
    platforms = {each.name: _platform(each, campaign, workspace) for each in usable}
    host = f"{socket.gethostname()}:{workspace.home}"
    return Site(campaign, store, Cargo(campaign, store, workspace), platforms, host)


def store_of(spec: Spec, in_cloud: bool) -> Store:
    kind, _, name = str(spec.store).partition(":")
    if kind == "hf":
        from training.campaign.stores.hub import HubCampaignStore

        return HubCampaignStore(name, spec.name)
    if kind == "modal":
        from training.campaign.stores.volume import VolumeStore

        return VolumeStore(name, spec.name)
    if in_cloud:
        raise InputError(
            f"Modal's cron cannot reach the folder {spec.store}. Make the store hf:OWNER/NAME or modal:VOLUME. To "
            "supervise from this machine instead, deploy with STATICFIRE_CAMPAIGN=none."
        )
    from training.campaign.stores.folder import FolderStore

    return FolderStore(Path(str(spec.store), spec.name))


def _platform(spec: PlatformSpec, campaign: Campaign, workspace: Workspace) -> Platform:
    if spec.kind == "kaggle":
        from training.campaign.platforms.on_kaggle import KagglePlatform

        return KagglePlatform(spec)
    if spec.kind == "modal":
        from training.campaign.platforms.on_modal import ModalPlatform

        return ModalPlatform(spec, campaign)
    from training.campaign.platforms.local import LocalPlatform

    return LocalPlatform(spec, workspace)
