"""The options by which a benchmark of the search chooses its simulated worlds."""


def parse_with_seeds(parser, count):
    """The options, and the seeds that they name."""
    parser.add_argument("--seeds", type=int, default=count)
    parser.add_argument("--first-seed", type=int, default=130, help="the search was developed on seeds below this")
    options = parser.parse_args()
    return options, range(options.first_seed, options.first_seed + options.seeds)
