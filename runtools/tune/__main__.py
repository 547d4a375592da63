from runtools.tune import main

main()
