"""The tfds builder of DomainNet, and the rule by which it shares its name with tfds's own builder."""

import importlib.util

import tensorflow_datasets as tfds

from uda_jax.data.benchmarks.copies import MissingCopyError
from uda_jax.data.benchmarks.domainnet import DOMAINNET, DomainNetFiles
from uda_jax.data.listing import Listing
from uda_jax.datasets.photos import PhotoBuilder, configs_of


class DomainNet(PhotoBuilder, skip_registration=True):  # type: ignore[call-arg]
    """DomainNet, with the configs `clipart`, `infograph`, `painting`, `quickdraw`, `real` and `sketch`.

    It has the same version, default config, features and class numbers as tfds's own `domainnet`, so each of the two
    builders can read what the other has prepared.
    """

    name = DOMAINNET.name
    BENCHMARK = DOMAINNET
    BUILDER_CONFIGS = configs_of(DOMAINNET)
    DEFAULT_BUILDER_CONFIG_NAME = "real"
    HAS_PATHS = False
    IMAGES_PER_SHARD = 2000  # Training keeps every shard open.
    MANUAL_DOWNLOAD_INSTRUCTIONS = (
        "This is optional, because files that are not found are downloaded. To use your own copy, put the domain's zip "
        "file or folder into manual_dir, together with its lists, such as clipart_train.txt and clipart_test.txt."
    )
    DESCRIPTION = "345 kinds of object, as clip art, infographics, paintings, doodles, photos and sketches."
    CITATION = (
        'Peng, Bai, Xia, Huang, Saenko and Wang, "Moment Matching for Multi-Source Domain Adaptation", ICCV 2019.'
    )
    CLASSES = """
        aircraft_carrier airplane alarm_clock ambulance angel animal_migration ant anvil apple arm asparagus axe
        backpack banana bandage barn baseball baseball_bat basket basketball bat bathtub beach bear beard bed bee belt
        bench bicycle binoculars bird birthday_cake blackberry blueberry book boomerang bottlecap bowtie bracelet brain
        bread bridge broccoli broom bucket bulldozer bus bush butterfly cactus cake calculator calendar camel camera
        camouflage campfire candle cannon canoe car carrot castle cat ceiling_fan cello cell_phone chair chandelier
        church circle clarinet clock cloud coffee_cup compass computer cookie cooler couch cow crab crayon crocodile
        crown cruise_ship cup diamond dishwasher diving_board dog dolphin donut door dragon dresser drill drums duck
        dumbbell ear elbow elephant envelope eraser eye eyeglasses face fan feather fence finger fire_hydrant fireplace
        firetruck fish flamingo flashlight flip_flops floor_lamp flower flying_saucer foot fork frog frying_pan garden
        garden_hose giraffe goatee golf_club grapes grass guitar hamburger hammer hand harp hat headphones hedgehog
        helicopter helmet hexagon hockey_puck hockey_stick horse hospital hot_air_balloon hot_dog hot_tub hourglass
        house house_plant hurricane ice_cream jacket jail kangaroo key keyboard knee knife ladder lantern laptop leaf
        leg light_bulb lighter lighthouse lightning line lion lipstick lobster lollipop mailbox map marker matches
        megaphone mermaid microphone microwave monkey moon mosquito motorbike mountain mouse moustache mouth mug
        mushroom nail necklace nose ocean octagon octopus onion oven owl paintbrush paint_can palm_tree panda pants
        paper_clip parachute parrot passport peanut pear peas pencil penguin piano pickup_truck picture_frame pig pillow
        pineapple pizza pliers police_car pond pool popsicle postcard potato power_outlet purse rabbit raccoon radio
        rain rainbow rake remote_control rhinoceros rifle river roller_coaster rollerskates sailboat sandwich saw
        saxophone school_bus scissors scorpion screwdriver sea_turtle see_saw shark sheep shoe shorts shovel sink
        skateboard skull skyscraper sleeping_bag smiley_face snail snake snorkel snowflake snowman soccer_ball sock
        speedboat spider spoon spreadsheet square squiggle squirrel stairs star steak stereo stethoscope stitches
        stop_sign stove strawberry streetlight string_bean submarine suitcase sun swan sweater swing_set sword syringe
        table teapot teddy-bear telephone television tennis_racquet tent The_Eiffel_Tower The_Great_Wall_of_China
        The_Mona_Lisa tiger toaster toe toilet tooth toothbrush toothpaste tornado tractor traffic_light train tree
        triangle trombone truck trumpet t-shirt umbrella underwear van vase violin washing_machine watermelon waterslide
        whale wheel windmill wine_bottle wine_glass wristwatch yoga zebra zigzag
    """

    def _list_splits(self, domain: str) -> dict[str, Listing]:
        try:
            # The default manual_dir holds the files of all datasets, and Office-Home has a folder named Clipart too.
            copy = DOMAINNET.copy_in(self._manual_root, named_only=self._manual_root_is_default)
            files = DomainNetFiles(copy, [domain])
        except MissingCopyError:
            files = DomainNetFiles(None, [domain])
        files.announce_downloads()
        return files.listings()[domain]


class _ProviderWithoutTensorFlow:
    """Gives the name `domainnet` to our builder only if TensorFlow is missing, when tfds's own cannot prepare data.

    The usual registration would break the user's program. tfds refuses a second builder with the same name, and it
    imports its own builders only when one is first needed. So either this import would fail, or tfds would later stop
    halfway through importing its builders and lose the rest of them.
    """

    def has_dataset(self, name: str) -> bool:
        return name == DomainNet.name and importlib.util.find_spec("tensorflow") is None

    def get_builder_cls(self, name: str) -> type[DomainNet]:
        return DomainNet


tfds.core.add_dataset_builder_provider(_ProviderWithoutTensorFlow(), index=0)
