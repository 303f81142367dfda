"""Keep each layer's most used experts, and let that set follow the conversation.

Counts decay each round. A candidate replaces a resident only when it is ahead by a margin, and only
so often, which keeps two near-equals from trading places at the cost of a read each time.
"""

from expertstream.compute.jit import Call
from expertstream.store.policies import PolicyOptions
from expertstream.store.policies._chosen import Rules, bind_chosen
from expertstream.store.ranking import Ranking


def bind(ranking: Ranking, options: PolicyOptions) -> Call:
    rules = Rules(
        share=1.0,
        keep=-1 if options.keep is None else options.keep,
        trial=0,
        lru_for_the_rest=False,
        decay=options.decay_per_token,
        margin=options.margin,
        interval=options.interval,
        swaps=options.swaps,
    )
    return bind_chosen(ranking, rules)
