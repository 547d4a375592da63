from runtools.sweep import main

main()
