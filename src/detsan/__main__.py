from detsan.cli import main

main()
