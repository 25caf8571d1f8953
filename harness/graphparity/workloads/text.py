"""Natural text: two prompt sets, and the passages that built workloads are cut from."""

SHORT_PROMPTS = (
    "The tide goes out twice a day because",
    "A good way to keep rice from sticking is",
    "def count_words(text):",
    "When the train finally stopped, the conductor",
    "Seven times eight is",
    "Dear neighbour, I am sorry about",
    "The three primary colours of light are",
    "SELECT name FROM cities WHERE",
)

PASSAGES = (
    "The ferry left the island at six each morning, whether or not anyone was waiting on the pier. In winter "
    "it carried little but post, milk and the district nurse, who slept on the bench beside the engine room "
    "because it was the only warm place on board. The captain had made the crossing for thirty-one years and "
    "claimed that he could tell the depth of the channel from the colour of the water. Nobody believed him "
    "until the night that the instruments failed, when he brought the boat in through thick fog, tied her "
    "up, and went home to his supper without saying a word about it to anyone.",
    "To make a plain vegetable soup, begin by cutting two onions, three carrots and a stick of celery into "
    "pieces of about the same size. Warm a little oil in a heavy pot and cook them gently for ten minutes, "
    "stirring now and then, until they are soft but not brown. Add a litre and a half of water, a bay leaf "
    "and a handful of lentils. Let the pot simmer for half an hour with the lid ajar. Taste it before you "
    "add any salt, because the flavour grows stronger as the water boils away. A spoonful of vinegar at the "
    "very end will do more for it than another hour on the stove.",
    "def merge(left, right):\n    result = []\n    while left and right:\n        if left[0] <= right[0]:\n"
    "            result.append(left.pop(0))\n        else:\n            result.append(right.pop(0))\n"
    "    return result + left + right\n\n\ndef merge_sort(items):\n    if len(items) < 2:\n"
    "        return list(items)\n    middle = len(items) // 2\n"
    "    return merge(merge_sort(items[:middle]), merge_sort(items[middle:]))\n\n\n"
    "for size in (0, 1, 5, 100):\n    numbers = [(7 * i) % 13 for i in range(size)]\n"
    "    assert merge_sort(numbers) == sorted(numbers)\n    print(size, 'items are in order')",
    "A glacier forms where more snow falls in winter than melts in summer. Year after year the lower layers "
    "are pressed by the weight above them, and the air between the crystals is squeezed into small bubbles. "
    "Once the ice is some tens of metres thick it begins to creep downhill, faster in the middle than at the "
    "sides, where the rock holds it back. Stones frozen into its base scratch long grooves in the valley "
    "floor. When the climate warms and the ice retreats, those grooves remain, and a geologist can read from "
    "them the direction in which it once moved.",
    "The committee met on 14 March and reviewed the accounts. Income for the year was 48,250, of which "
    "31,900 came from members and the rest from the spring fair. Repairs to the roof cost 12,480, nearly "
    'twice the estimate. "We can paint the hall or we can replace the boiler," said the treasurer, "but we '
    'cannot do both." After a long discussion it was agreed, by nine votes to four, that the boiler should '
    "come first. The secretary will ask three firms for prices and report at the next meeting, which will "
    "be held in the library at 7:30 on the second Tuesday of April.",
    "Question: A tank holds 240 litres and is one quarter full. A pump adds 15 litres a minute while a leak "
    "loses 3 litres a minute. How long does it take to fill the tank?\nAnswer: One quarter of 240 is 60, so "
    "180 litres are missing. The level rises by 15 - 3 = 12 litres a minute. Since 180 / 12 = 15, the tank "
    "is full after 15 minutes.\nQuestion: A cyclist rides 18 km in 45 minutes. How far does she ride in two "
    "hours at the same speed?\nAnswer: 45 minutes is three quarters of an hour, so her speed is 24 km an "
    "hour, and in two hours she rides 48 km.",
    "If the printer shows a flashing orange light, first check that the paper tray is closed and that no "
    "sheet is caught behind the rear cover. Switch the machine off, wait for twenty seconds, and switch it "
    "on again. Should the light still flash, open the settings page, choose Maintenance, and note the code "
    "shown there. Codes that begin with E mean that a cartridge is not seated properly; codes that begin "
    "with F mean that the rollers need cleaning. Do not use alcohol on the rollers. A damp cloth is enough, "
    "provided that you let them dry before you print.",
    "Le marché ouvre à sept heures, et les premiers clients arrivent avant le soleil. Am Nachmittag wird es "
    "ruhiger, und die Händler räumen ihre Stände auf. Por la noche la plaza queda vacía. My grandmother "
    "could bargain in all three languages, though she could write in none of them, and she kept her "
    "accounts by moving dried beans from one jar to another. She said that a customer who argues about the "
    "price has already decided to buy, and that the one to worry about is the one who smiles, says that "
    "everything looks lovely, and keeps both hands in his pockets.",
)

# Eight prompts of about 400 word-piece tokens: one batch of them fills a large capture shape.
LONG_PROMPTS = tuple(
    "\n\n".join((PASSAGES * 2)[first : first + 3]).rsplit(" ", 4)[0] for first in range(len(PASSAGES))
)
