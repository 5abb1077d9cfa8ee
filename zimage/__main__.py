from zimage.cli import main

main()
