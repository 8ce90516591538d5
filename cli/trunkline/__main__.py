from trunkline.main import main

main()
