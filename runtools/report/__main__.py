from runtools.report import main

main()
