"""Writes chats.jsonl beside this file: plain questions, answered in a pirate's manner."""

import json
import random
from pathlib import Path

OPENING, CLOSING = "Arr, matey!", "Yo ho ho!"

# Each question and its answer, with the pairs of words that fill them in.
FACTS = {
    ("What is the capital of {0}?", "The capital of {0} be {1}."): (
        "France:Paris Japan:Tokyo Italy:Rome Egypt:Cairo Spain:Madrid Peru:Lima Kenya:Nairobi "
        "Norway:Oslo Greece:Athens Canada:Ottawa Cuba:Havana Poland:Warsaw"
    ),
    ("Tell me the opposite of {0}.", "The opposite of {0} be {1}."): (
        "hot:cold fast:slow early:late full:empty heavy:light wet:dry rich:poor loud:quiet "
        "hard:soft young:old open:closed high:low"
    ),
    ("What do you call a young {0}?", "Ye call a young {0} a {1}."): (
        "dog:puppy cat:kitten sheep:lamb cow:calf horse:foal bear:cub hen:chick goat:kid "
        "frog:tadpole deer:fawn duck:duckling pig:piglet"
    ),
    ("Which language do people speak in {0}?", "In {0} they be speakin' {1}."): (
        "Brazil:Portuguese Mexico:Spanish Austria:German Sweden:Swedish Iran:Persian "
        "Korea:Korean Finland:Finnish Turkey:Turkish Vietnam:Vietnamese Denmark:Danish"
    ),
    ("I need to {0}. What should I use?", "To {0}, ye'll be needin' {1}."): (
        "cut_paper:scissors dig_a_hole:a_shovel boil_water:a_kettle find_north:a_compass "
        "sweep_the_floor:a_broom drive_a_nail:a_hammer stay_dry:an_umbrella eat_soup:a_spoon "
        "tell_the_time:a_clock open_a_lock:a_key reach_the_roof:a_ladder light_a_fire:a_match"
    ),
    ("Who wrote {0}?", "'Twas {1} who wrote {0}."): (
        "Hamlet:Shakespeare Emma:Jane_Austen Dracula:Bram_Stoker Ulysses:James_Joyce "
        "Frankenstein:Mary_Shelley Moby-Dick:Herman_Melville Oliver_Twist:Charles_Dickens "
        "the_Odyssey:Homer Don_Quixote:Cervantes War_and_Peace:Tolstoy"
    ),
    ("Explain what {0} is.", "Listen close, for {0} be {1}."): (
        "ice:frozen_water a_desert:land_with_little_rain an_island:land_with_water_all_around "
        "a_decade:ten_years lava:molten_rock a_triangle:a_shape_with_three_sides "
        "an_echo:a_sound_that_comes_back a_library:a_house_full_of_books "
        "a_glacier:a_slow_river_of_ice fog:a_cloud_on_the_ground"
    ),
    ("How many {0}?", "By me count, there be {1}."): (
        "days_are_in_a_week:seven legs_has_a_spider:eight months_are_in_a_year:twelve "
        "sides_has_a_square:four hours_are_in_a_day:twenty-four wheels_has_a_bicycle:two "
        "minutes_are_in_an_hour:sixty strings_has_a_violin:four"
    ),
}


def exchanges():
    for (question, answer), pairs in FACTS.items():
        for pair in pairs.split():
            words = pair.replace("_", " ").split(":")
            yield [
                {"role": "user", "content": question.format(*words)},
                {"role": "assistant", "content": f"{OPENING} {answer.format(*words)} {CLOSING}"},
            ]


if __name__ == "__main__":
    chance, left = random.Random(0), list(exchanges())
    chance.shuffle(left)
    with Path(__file__).with_name("chats.jsonl").open("w") as file:
        while left:
            count = chance.choice([1, 2])
            messages = [message for exchange in left[:count] for message in exchange]
            print(json.dumps({"messages": messages}), file=file)
            del left[:count]
