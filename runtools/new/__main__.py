from runtools.new import main

main()
