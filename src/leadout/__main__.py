from leadout.cli import main

main()
