cmake_minimum_required(VERSION 3.18)
project(baton_kernels LANGUAGES CXX)
