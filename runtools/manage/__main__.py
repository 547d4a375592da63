from runtools.manage import main

main()
