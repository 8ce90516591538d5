module example.com/trunkline-example

go 1.21
