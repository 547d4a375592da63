from runtools.play import main

main()
