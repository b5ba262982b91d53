"""Factual prose to score a model on. Its own samples hold little that surprises it."""

_TEXT = """
Work on the Eddystone Rocks, some 14 kilometres off Rame Head, could go on only in summer and at
low water. The first tower, an ornate wooden octagon lit in November 1698, was swept away with its
builder in the Great Storm of 1703. The second stood for nearly fifty years before its lantern
caught fire. For the third, finished in 1759, granite blocks were dovetailed to one another and to
the reef, and bedded in a lime that sets under water, a recipe that led eventually to Portland
cement. That tower outlasted the gneiss beneath it: by 1877 the sea had hollowed out the rock so
far that the whole structure shook in a gale. Its upper part was taken down and put up again on
Plymouth Hoe, at the expense of the townspeople, while the stump proved too strong to dismantle and
still stands beside its successor. Trinity House added a helicopter deck in 1980 and withdrew the
keepers two years later. The present light, 41 metres above high water, flashes twice every ten
seconds and is monitored from Harwich, in Essex.

Unlike most salamanders, the axolotl reaches sexual maturity without metamorphosis, keeping its
feathery gills and finned tail for life. Wild populations are confined to the canals of Xochimilco,
on the southern edge of Mexico City, where introduced tilapia and Asian carp eat the eggs and
compete for worms, insect larvae and small crustaceans. A survey in 1998 counted about 6,000
animals per square kilometre; one in 2014 found fewer than 40. Laboratory stocks, by contrast,
thrive. Most descend from 34 specimens shipped to Paris in the 1860s, and carry some tiger
salamander ancestry from a later cross. Within hours of an amputation, skin migrates over the wound
and signals the underlying connective tissue to form a blastema, from which bone, muscle and nerve
are rebuilt without a scar. The genome, published in 2018, runs to 32 billion base pairs, roughly
ten times the human total, much of it repetitive. Thyroxine will still induce the adult form,
although treated individuals tend to have shorter lives and regenerate more slowly.

Uruguay, as reigning Olympic champions, were awarded the 1930 tournament after offering to pay
every visiting team's expenses, yet two months before the opening match no European association had
entered. Belgium, France, Romania and Yugoslavia were finally persuaded to make the fortnight's
crossing, three of them aboard the same liner, on whose deck the players trained. Heavy rain had
delayed the Estadio Centenario, so the early fixtures went to the club grounds of Nacional and
Peñarol. Both semi-finals ended 6-1. Before the final, on 30 July, the sides could not agree on a
ball, and it was ruled that each would supply one for a half; Argentina led 2-1 with theirs and
lost 4-2. The following day was declared a national holiday in Montevideo, while in Buenos Aires a
crowd stoned the consulate. Offended by the poor turnout, the holders declined to defend their
title in Italy four years later, and stayed away again in 1938. They returned in 1950 and won,
coming from behind against the hosts before some 200,000 spectators at the Maracanã.

Pressing a key on a Mellotron pushes a strip of magnetic tape against a playback head, and a spring
hauls it back on release, so no note can last much beyond eight seconds. The instrument was built
in Birmingham from 1963, closely following an American design, and was first marketed for the
parlour, with rhythm accompaniments under the left hand. Its wavering flutes open "Strawberry
Fields Forever", and its three massed violins became a signature of King Crimson, Genesis and the
Moody Blues. Touring musicians disliked it: smoke, humidity and uneven mains voltage all bent the
pitch, and a full chord could slow the motor audibly. The lighter M400, of which more than 1,800
were sold, had a removable frame of tapes. After a dispute with a distributor the makers lost the
right to the name and traded as Novatron until 1986, by which time samplers had taken the market.
Critics have since credited those very defects for its revival on albums by Oasis and Radiohead,
and production resumed, in small numbers, in both Britain and Sweden.
"""
PROSE = tuple(" ".join(passage.split()) for passage in _TEXT.split("\n\n"))
